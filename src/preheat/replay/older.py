"""What can still be compared of an entry that an older recorder made.

The fingerprints of code that runs outside Dynamo's sight depend on the recorder, so they are left out here. That is
safe because such an entry is never replayed: a match only says that a trace is likely to find its native code stored.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from preheat.entry.guards import Parts, Probe
from preheat.entry.records import Body
from preheat.errors import NotReplayable

State = Mapping[str, str]

_RECORDER_DEPENDENT = (Probe.OPAQUE, Probe.OPERATOR)
# Every recorder has noted these where they were set. Any other name that an entry lacks may be newer than the entry.
_ALWAYS_NOTED = re.compile(
    r"torch\.(_dynamo\.|_inductor\.|_functorch\.|compiler\.|fx\.experimental\._)config\."
    r"|\$(TORCHINDUCTOR|TORCHDYNAMO)_|torch function mode |DistributedDataParallel's bucket size"
)


def comparable_body(body: Body) -> Body:
    """Returns a copy of ``body`` without the facts that this recorder would fingerprint differently."""
    facts = [fact for fact in body.guards.facts if fact.probe not in _RECORDER_DEPENDENT]
    return replace(body, guards=replace(body.guards, facts=facts))


def options(stored: State, live: Callable[[], State], parts: Callable[[], Mapping[str, Parts]]) -> State:
    """Returns the live options, with the stored value in place of each one that cannot be compared."""
    try:
        now = live()
    except NotReplayable:
        # This recorder declines something that the older one took. The trace will report it.
        return stored
    changed = (name for name, value in stored.items() if now.get(name, value) != value)
    return {**now, **{name: stored[name] for name in changed if _is_opaque(stored[name], parts)}}


def ambient(stored: State, live: Callable[[], State], parts: Callable[[], Mapping[str, Parts]]) -> State:
    """Returns the live state as ``options`` does, without the names that the entry's recorder may not have known."""
    now = options(stored, live, parts)
    return {name: value for name, value in now.items() if name in stored or _ALWAYS_NOTED.match(name)}


def _is_opaque(fingerprint: str, parts: Callable[[], Mapping[str, Parts]]) -> bool:
    if not fingerprint.startswith("#"):
        return False
    # A pattern's fingerprint is that of its function, followed by that of its text.
    made_of = parts().get(f"#{fingerprint.split('#')[1]}")
    return made_of is not None and made_of.label.startswith("what ")
