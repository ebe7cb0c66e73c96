"""What a lookup can find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from preheat.compat.evaluator import Frame, Verdict
from preheat.replay import verdict
from preheat.replay.lookup import Candidate, Candidates, Query


@dataclass(frozen=True)
class Hit:
    """A stored entry fits, and is loaded. ``verdict`` runs it."""

    verdict: Verdict
    candidate: Candidate
    candidates: Candidates


@dataclass(frozen=True)
class Skip:
    """The frame is to run as plain Python."""

    verdict: Verdict


@dataclass(frozen=True)
class Eager(Skip):
    """The frame is to run as plain Python, now and for calls like this one, until an entry fits them."""

    # False for a frame that Dynamo would leave alone too.
    is_miss: bool = True
    # A further condition for a later call to get the same answer.
    only_while: Callable[[Frame], bool] | None = None


@dataclass(frozen=True)
class Ready:
    """The frame is to run a variant that this process had already loaded, or has just traced."""

    verdict: Verdict


@dataclass(frozen=True)
class Miss:
    """No stored entry can be replayed. It holds what a policy needs to explain that, or to compile."""

    query: Query
    # None if there is no store to look in.
    candidates: Candidates | None
    faults: Sequence[Exception]
    # An entry fits, but --check has found its graph wrong.
    is_quarantined: bool
    # An entry of an older recorder fits. A trace can confirm it.
    unconfirmed: Candidate | None
    # Another thread was tracing, which patches torch for a while. An entry may have failed for that alone.
    is_doubtful: bool
    # ``Turn.changes`` when the lookup began.
    changes_before: int


Answer = Hit | Skip | Ready
Found = Answer | Miss

NEVER_COMPILE = Skip(verdict.skip(always=True))
EAGER_ONCE = Skip(verdict.skip(always=False, below=True))
EAGER = Eager(EAGER_ONCE.verdict)
PASS_THROUGH = Eager(verdict.skip(always=False), is_miss=False)
