"""Gives each set of arguments its region, and each call the policy that is in force for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any

from preheat import settings
from preheat.compat import dynamo_if_loaded
from preheat.process import SharedState
from preheat.runtime.observe.rehearsers import Rehearsers
from preheat.runtime.serve.arrival import CompileOptions
from preheat.runtime.serve.policies import Compile, FailOnRecompile, Policy, Raise, RunEagerly
from preheat.runtime.serve.region import Region
from preheat.runtime.serve.turn import Turn

_BY_SETTING: dict[str, Policy] = {"compile": Compile(), "eager": RunEagerly(), "error": Raise()}
_BY_STANCE: dict[str, Policy] = {"eager_on_recompile": RunEagerly(), "fail_on_recompile": FailOnRecompile()}
# Under any other stance, a call is left to torch.compile.
STANCES = ("default", *_BY_STANCE)


def _policy_in_force(on_miss: str | None) -> Policy:
    """Returns the policy for this thread now. ``on_miss`` is the argument of ``preheat.compile``."""
    if (rehearser := Rehearsers.get().current()) is not None and rehearser.is_build:
        return _BY_SETTING["compile"]
    chosen = on_miss or settings.current().on_miss
    return _BY_STANCE.get(dynamo_if_loaded.stance()) or _BY_SETTING.get(chosen) or _in_background()


@functools.cache
def _in_background() -> Policy:
    # Imported here, so that a start under any other policy does not pay for it.
    from preheat.runtime.background.policy import CompileInBackground

    return CompileInBackground()


class _Regions(SharedState):
    def __init__(self) -> None:
        self.all: list[tuple[str | None, Region]] = []
        self.lock = threading.RLock()

    def after_fork(self) -> None:
        self.lock = threading.RLock()


def region_for(arguments: Mapping[str, Any], on_miss: str | None) -> Region:
    """Returns the one region for these arguments, so that compiling a function again finds its variants."""
    regions = _Regions.get()
    with regions.lock:
        for chosen, region in regions.all:
            known = region.options.arguments
            # The text tells 1 from True, which compare equal.
            if chosen == on_miss and repr(known) == repr(arguments) and known == arguments:
                return region
        region = Region(CompileOptions(arguments), functools.partial(_policy_in_force, on_miss))
        regions.all.append((on_miss, region))
        # Now, so that the first call imports nothing, and a fork is noticed from here on.
        region.policy()
        Turn.get()
        return region
