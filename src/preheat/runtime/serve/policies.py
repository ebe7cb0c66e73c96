"""What a hit and a miss lead to. Each value of ``on_miss`` is one small class.

The modules that trace are imported where they are needed, since they import Dynamo.
"""

from __future__ import annotations

import abc
from collections.abc import Hashable
from typing import TYPE_CHECKING

from preheat import settings
from preheat.compat import dynamo_if_loaded
from preheat.compat.evaluator import Verdict
from preheat.counters import Outcome
from preheat.errors import CacheMiss, PreheatError
from preheat.host import stores
from preheat.notices import warn_once
from preheat.replay import frames
from preheat.replay.lookup import Candidate, Explanation
from preheat.runtime.observe import outermost
from preheat.runtime.serve import faults, misses, search, variants
from preheat.runtime.serve.answers import EAGER, NEVER_COMPILE, Answer, Hit, Miss, Ready, Skip
from preheat.runtime.serve.arrival import Arrival, load_dynamo
from preheat.runtime.serve.eager import prospects, skipping
from preheat.runtime.serve.eager.follower import Follower
from preheat.runtime.serve.turn import Turn
from preheat.store import journal

if TYPE_CHECKING:
    from preheat.runtime.serve.confirmation import ConfirmingTrace


class Policy(abc.ABC):
    # Whether a compiler may be run.
    may_build = False
    # Whether a frame that has missed is compiled elsewhere, without another call.
    defers = False
    # The seconds for which a listing of the stores is used again.
    max_listing_age = 0.0

    def on_hit(self, arrival: Arrival, hit: Hit) -> Verdict:
        variants.count_hit(arrival, hit.candidate)
        if hit.candidate.entry.program and settings.current().check:
            from preheat.runtime.serve import verification

            return verification.compile_beside(arrival, hit.candidate)
        arrival.state.note_loaded()
        variants.register(arrival, hit.verdict, hit.candidate.entry, hit.candidates)
        return hit.verdict

    def on_miss(self, arrival: Arrival, miss: Miss) -> Answer:
        if miss.unconfirmed is None:
            if skip := self.left_alone(arrival, miss):
                return skip
            if not self.needs_turn(miss):
                return self.decide(arrival, miss)
        with search.turn_to_trace(arrival, miss) as found:
            if not isinstance(found, Miss):
                return found
            return self.decide(arrival, found) if found.unconfirmed is None else self.confirm(arrival, found)

    def left_alone(self, arrival: Arrival, miss: Miss) -> Skip | None:
        """Returns the answer for a frame that Dynamo would not trace, and None for any other."""
        return skipping.left_alone(arrival, miss)

    def needs_turn(self, miss: Miss) -> bool:
        """Returns whether ``decide`` must wait until no other thread traces."""
        return False

    @abc.abstractmethod
    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        """Answers a frame that Dynamo would trace, and that no entry of any recorder fits."""

    def confirm(self, arrival: Arrival, miss: Miss) -> Answer:
        """Answers a frame that only an entry of an older recorder fits. Every policy allows it one trace."""
        from preheat.runtime.serve import confirmation

        attempt = confirmation.attempt(arrival, miss, self.may_build)
        if not isinstance(attempt, confirmation.ConfirmingTrace):
            return attempt
        return self.on_confirmed(attempt) if attempt.is_confirmed else self.on_unconfirmed(attempt)

    def on_confirmed(self, attempt: ConfirmingTrace) -> Answer:
        attempt.adopt()
        attempt.report_confirmed()
        return Ready(attempt.traced.verdict)

    def on_unconfirmed(self, attempt: ConfirmingTrace) -> Answer:
        attempt.accept_as_miss(self.may_build)
        return Ready(attempt.traced.verdict)


class RunEagerly(Policy):
    """``on_miss="eager"``: the call runs as plain Python. Each kind of call is reported once."""

    max_listing_age = 5.0

    def on_hit(self, arrival: Arrival, hit: Hit) -> Verdict:
        # So that the frame's other entries are at hand before a call needs them.
        Follower.get().watch(arrival, hit.candidate.entry.code, has_missed=False)
        if arrival.state.has_missed:
            outermost.note_change_over()
        return super().on_hit(arrival, hit)

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        self.report(arrival, miss)
        faults.or_warn(lambda: Follower.get().send_call(arrival.cache))
        return EAGER

    def report(self, arrival: Arrival, miss: Miss) -> None:
        """Reports a miss, unless this kind of call has missed before."""
        if arrival.state.note_miss(frames.call_signature(arrival.frame)):
            misses.report_untraced(arrival, miss, Outcome.EAGER_FALLBACK)


class WithoutCompiler(RunEagerly):
    """Stands in for a policy that compiles, where there is no compiler and a trace would find nothing."""

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        answer = super().decide(arrival, miss)
        misses.warn_of_no_compiler(arrival)
        return answer


class WithoutDynamo(RunEagerly):
    """Stands in for every policy that would trace, in a process that was forked during a compile."""

    def on_miss(self, arrival: Arrival, miss: Miss) -> Answer:
        if skip := self.left_alone(arrival, miss):
            return skip
        cause = "this process was forked while another thread compiled, so nothing can be compiled in it"
        warn_once("fork", f"{arrival.name} runs eagerly: {cause}. Fork before or after a compile")
        return self.decide(arrival, miss)


class Compile(Policy):
    """``on_miss="compile"``: the call waits for a compile, by this process or by another."""

    may_build = True

    def on_miss(self, arrival: Arrival, miss: Miss) -> Answer:
        if arrival.state.at_limit is not None:
            return arrival.state.at_limit
        if Turn.get().is_lost:
            return WithoutDynamo().on_miss(arrival, miss)
        if prospects.is_trace_in_vain(arrival, miss):
            return WithoutCompiler().on_miss(arrival, miss)
        return super().on_miss(arrival, miss)

    def left_alone(self, arrival: Arrival, miss: Miss) -> Skip | None:
        """Asks Dynamo itself. If it never traces the frame's code, that is stored for the next process."""
        load_dynamo()
        from preheat.record import compiler

        if not dynamo_if_loaded.never_traces(arrival.frame):
            return NEVER_COMPILE if compiler.would_skip(arrival.frame, arrival.is_top) else None
        if arrival.cache is not None:
            try:
                compiler.remember_skip(miss.query, arrival.cache)
            except (OSError, PreheatError) as fault:
                stores.report_fault(fault)
        return NEVER_COMPILE

    def needs_turn(self, miss: Miss) -> bool:
        return True

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        from preheat.runtime.serve import compilation

        return compilation.compile_or_await(arrival, miss)


class _Refusal(Policy):
    """Ends the call with an error."""

    def needs_turn(self, miss: Miss) -> bool:
        # A doubtful miss is looked up again first, since an error cannot be taken back.
        return miss.is_doubtful

    @abc.abstractmethod
    def refuse(self, arrival: Arrival, why: Explanation) -> Answer: ...

    def on_miss(self, arrival: Arrival, miss: Miss) -> Answer:
        if miss.unconfirmed and (why := arrival.state.refused.get(_refusal_key(arrival, miss.unconfirmed))):
            return self.refuse(arrival, why)
        return super().on_miss(arrival, miss)

    def on_unconfirmed(self, attempt: ConfirmingTrace) -> Answer:
        why, arrival = attempt.explain(), attempt.arrival
        for error in attempt.traced.errors:
            stores.report_fault(error)
        why.differences += faults.passed_over(attempt.traced.errors)
        # So that the same call is refused again without another trace.
        arrival.state.refused[_refusal_key(arrival, attempt.older)] = why
        return self.refuse(arrival, why)


def _refusal_key(arrival: Arrival, older: Candidate) -> Hashable:
    return older.key, frames.call_signature(arrival.frame)


class Raise(_Refusal):
    """``on_miss="error"``: the call raises ``CacheMiss``."""

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        raise _cache_miss(misses.report_untraced(arrival, miss, Outcome.ERROR))

    def refuse(self, arrival: Arrival, why: Explanation) -> Answer:
        raise _cache_miss(misses.report(arrival, Outcome.ERROR, why))


def _cache_miss(event: journal.Event) -> CacheMiss:
    return CacheMiss(
        "\n  ".join([f"no stored entry fits {event.frame}, and on_miss is 'error'", *journal.causes(event)])
    )


class FailOnRecompile(_Refusal):
    """torch's stance of that name: the frame goes to Dynamo, which raises its own error."""

    def decide(self, arrival: Arrival, miss: Miss) -> Answer:
        return Ready(arrival.options.compiler.unrecorded(arrival.frame, arrival.dynamo_args, arrival.is_top))

    def refuse(self, arrival: Arrival, why: Explanation) -> Answer:
        # torch's error cannot hold our reason.
        misses.report(arrival, Outcome.ERROR, why)
        return Ready(arrival.options.compiler.unrecorded(arrival.frame, arrival.dynamo_args, arrival.is_top))
