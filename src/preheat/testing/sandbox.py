"""Puts stores in memory in place of every real one, for the time of a block."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Self, TypeVar
from unittest import mock

from preheat import counters, process, settings
from preheat.bundle import registry, usage
from preheat.counters import Stats
from preheat.errors import PreheatError
from preheat.host import stores
from preheat.testing import torch_caches
from preheat.testing.tier import Counts, Tier

T = TypeVar("T")


@dataclass(frozen=True)
class MachineRun(Generic[T]):
    """What a function returned on a new machine, what ``preheat.stats()`` said there, and that machine's store."""

    value: T
    stats: Stats
    local: Tier


@contextlib.contextmanager
def _variables(chosen: Mapping[str, str]) -> Iterator[None]:
    """Replaces preheat's variables and those in ``chosen``. Others are left as the block leaves them."""

    def take() -> dict[str, str]:
        names = [name for name in os.environ if name.startswith("PREHEAT_") or name in chosen]
        return {name: os.environ.pop(name) for name in names}

    before = take()
    os.environ.update(chosen)
    try:
        yield
    finally:
        take()
        os.environ.update(before)


@contextlib.contextmanager
def _settings(chosen: Mapping[str, object]) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(prefix="preheat-sandbox-") as folder,
        # The folder takes the journal, and the store of any child process.
        _variables({settings.variable("dir"): folder, **torch_caches.folder_variables()}),
    ):
        settings.Choices.get().reads_project_file = False
        settings.configure(**chosen)
        yield


def _forget() -> None:
    """Saves what is pending to the store that it was meant for, and drops torch's compiled code."""
    try:
        process.flush()
    finally:
        torch_caches.forget_compiles()


class Sandbox:
    """``with Sandbox(**settings) as sandbox:`` is a machine with empty stores, default settings and counters at 0.

    ``local`` is preheat's store, and ``remote`` the one behind it unless ``remote=False``. ``torch_local`` and
    ``torch_remote`` are torch's own caches, which ``torch_caches=False`` switches off. Entering and leaving call
    ``torch.compiler.reset()``.
    """

    def __init__(self, *, remote: bool = True, torch_caches: bool = True, **settings: object) -> None:
        if not isinstance(remote, bool):
            raise TypeError("a sandbox's remote store is in memory: remote must be True or False")
        if not isinstance(torch_caches, bool):
            raise TypeError(f"torch_caches must be True or False, not {torch_caches!r}")
        self.local = Tier("local")
        self.remote = Tier("remote")
        self.torch_local = Tier("torch_local")
        self.torch_remote = Tier("torch_remote")
        self._has_remote = remote
        self._has_torch_caches = torch_caches
        self._settings = settings
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(registry.UserKinds.get().by_name))
            if not self._has_torch_caches:
                stack.enter_context(torch_caches.switched_off())
            stack.enter_context(self._machine(self.local, self.torch_local, self._settings))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    @contextlib.contextmanager
    def _machine(self, local: Tier, torch_local: Tier, chosen: Mapping[str, object]) -> Iterator[None]:
        _forget()
        with process.new_machine(), _settings(chosen), torch_caches.caches_replaced(torch_local, self.torch_remote):
            stores.replace_tiers(local, self.remote if self._has_remote else None)
            usage.start()
            try:
                yield
            finally:
                _forget()

    def on_new_machine(
        self, function: Callable[[], T], *, compiler: bool = True, local: Tier | None = None, **changes: object
    ) -> MachineRun[T]:
        """Calls ``function`` as on a machine that shares only the remote stores with this one.

        It starts from the settings in force, with ``changes``. ``local`` gives it a store in place of an empty one:
        ``local=sandbox.local`` is a restart of this machine.
        """
        if not self._entered:
            raise PreheatError("on_new_machine() must be called inside the sandbox's `with` block")
        local = Tier("local") if local is None else local
        with (
            self._machine(local, Tier("torch_local"), {**settings.Choices.get().configured, **changes}),
            contextlib.nullcontext() if compiler else torch_caches.no_compiler(),
        ):
            value = function()
            process.flush()
            return MachineRun(value, counters.stats(), local)

    def _tiers(self) -> tuple[Tier, ...]:
        return self.local, self.remote, self.torch_local, self.torch_remote

    def counts(self, kind: str = "") -> Counts:
        """Returns the sum of the counts of all four tiers."""
        return sum((tier.counts(kind) for tier in self._tiers()), Counts())

    def reset(self) -> None:
        """Sets the counts of every tier to 0, and keeps what is stored."""
        for tier in self._tiers():
            tier.reset()

    def report(self) -> str:
        """Returns the counts and stored keys of each tier, by kind."""
        return "\n".join(tier.report() for tier in self._tiers())

    def __str__(self) -> str:
        return self.report()
