"""Tells the frames that Dynamo would leave alone from those that have missed, without importing Dynamo."""

from __future__ import annotations

import sys

from preheat.compat import dynamo_if_loaded
from preheat.entry.records import Action
from preheat.replay.identity.fingerprint import is_torch_name
from preheat.runtime.serve.answers import NEVER_COMPILE, PASS_THROUGH, Miss, Skip
from preheat.runtime.serve.arrival import Arrival

_LIBRARIES = sys.stdlib_module_names | dynamo_if_loaded.SKIPPED_LIBRARIES


def left_alone(arrival: Arrival, miss: Miss) -> Skip | None:
    """Returns the answer for a frame that is no miss, since Dynamo would not trace it. Returns None for any other."""
    frame = arrival.frame
    is_skipped = dynamo_if_loaded.never_traces(frame)
    if is_skipped or frame.f_code.co_name == "__setattr__":
        return NEVER_COMPILE
    if is_skipped is False or arrival.is_top:
        return None
    home = str(frame.f_globals.get("__name__"))
    if not (
        is_torch_name(home) or home.partition(".")[0] in _LIBRARIES or frame.f_code.co_filename.startswith("<frozen")
    ):
        return None
    # Dynamo does trace a few of these. So this is a guess, which an entry overrules, now or when one is stored.
    was_traced = miss.candidates and any(it.entry.action is Action.RUN for it in miss.candidates.all)
    return None if was_traced else PASS_THROUGH
