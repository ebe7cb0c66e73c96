"""Says why a frame has missed."""

from __future__ import annotations

from typing import Any

from preheat.compat import version
from preheat.counters import Outcome, Reason
from preheat.entry.records import RECORDER, Declined
from preheat.errors import Untrusted
from preheat.host import events, stores
from preheat.notices import warn_once
from preheat.replay.lookup import Explanation
from preheat.runtime.serve import faults
from preheat.runtime.serve.answers import Miss
from preheat.runtime.serve.arrival import Arrival
from preheat.store import journal

_OLDER = "an earlier release stored its entry, and no trace has confirmed it yet"
_DOUBT = "another thread was compiling meanwhile, which may be the only cause"


def explain(arrival: Arrival, miss: Miss) -> Explanation:
    """Returns how the nearest stored entry differs, or what kept an entry from being tried."""
    nearest, candidates = Explanation(Reason.NEW), miss.candidates
    met: list[Exception] = []
    if candidates is not None:
        nearest = faults.caught(lambda: candidates.explain(miss.query), [] if miss.is_doubtful else met) or nearest
        met += candidates.take_faults()
        faults.report(met)
    met = [*miss.faults, *met]
    if miss.is_quarantined:
        return Explanation(Reason.QUARANTINED, ["--check found it wrong, and quarantined it"])
    if untrusted := [fault for fault in met if isinstance(fault, Untrusted)]:
        stores.report_fault(untrusted[0])
        if nearest.reason is Reason.NEW:
            return Explanation(Reason.UNTRUSTED, ["its stored entry is not signed by a trusted key"])
    if nearest.reason is Reason.NEW and (later := faults.passed_over(met)):
        return Explanation(Reason.RELEASE, later)
    if nearest.reason is Reason.NEW and arrival.cache is not None and (outage := arrival.cache.outage) is not None:
        return Explanation(Reason.REMOTE, [f"the local store had no entry, and the remote one {outage}"])
    if damage := [str(fault) for fault in met if faults.is_damage(fault)]:
        return Explanation(Reason.DAMAGED, [f"it is damaged: {damage[0]}"], nearest.other_shapes, nearest.same_shapes)
    nearest.differences += [_DOUBT] if miss.is_doubtful else []
    return nearest


def report_untraced(arrival: Arrival, miss: Miss, outcome: Outcome) -> journal.Event:
    """Reports a miss that no trace follows. If a trace elsewhere could store nothing, that is given as the reason."""
    why = explain(arrival, miss) if miss.unconfirmed is None else Explanation(Reason.RELEASE, [_OLDER])
    # An entry of this very code shows that it can be stored.
    if why.reason in (Reason.NEW, Reason.CODE) and (unstored := faults.caught(lambda: _declined(arrival, miss), [])):
        return report(arrival, outcome, Explanation(Reason.UNSUPPORTED), unstored=unstored)
    return report(arrival, outcome, why)


def _declined(arrival: Arrival, miss: Miss) -> str:
    if (cache := arrival.cache) is None:
        return ""
    if not arrival.state.is_followed(key := arrival.identity.key):
        cache.fetch(Declined, key)
    here = (miss.query.code, version.torch_build(), RECORDER)
    notes = cache.find(Declined, key).records.values()
    return next((it.why for it in notes if (it.code, it.torch, it.recorder) == here), "")


def warn_of_no_compiler(arrival: Arrival) -> None:
    warn_once(
        "compiler",
        f"{arrival.name} runs eagerly: no stored entry fits it, and there is no C++ compiler here. "
        "`preheat why` says what differs",
    )


def report(arrival: Arrival, outcome: Outcome, why: Explanation, **details: Any) -> journal.Event:
    event = events.make(arrival.name, outcome, why.reason, differences=why.differences, **details)
    events.report(event)
    return event
