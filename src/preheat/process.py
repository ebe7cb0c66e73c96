"""The one owner of what preheat remembers while a program runs, with its one fork hook and its one exit hook.

A module that has state declares a subclass of ``State``, and reaches its instance with ``get()``. The ``Process`` makes
that instance at first use, and calls its hooks. A sandbox puts another ``Process`` in place.
"""

from __future__ import annotations

import atexit
import contextlib
import functools

# Its exit hook must be registered before ours, so that handlers are still open when ours runs.
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self


class State:
    """A part of the process's state that a sandbox starts afresh, such as settings, stores or counters.

    Creating an instance must have no side effect.
    """

    @classmethod
    def get(cls) -> Self:
        states = _current.states
        state: Self = states.get(cls) or states.setdefault(cls, cls())
        return state

    def on_use(self, key: str) -> None:
        """Is called when the record with this key was written or used."""

    def save(self, explicit: bool) -> None:
        """Writes what is pending. ``explicit`` is True for ``flush()``, and False when the process is exiting."""

    def wait(self, explicit: bool) -> None:
        """Waits for work in the background. It is called after every state has saved."""

    def at_exit(self) -> None:
        """Is called once, when all is saved."""

    def before_fork(self) -> None:
        """Is called in the parent, which may take a lock here."""

    def after_fork_in_parent(self) -> None:
        """Releases what ``before_fork`` took."""

    def after_fork(self) -> None:
        """Is called in the child, where other threads are gone and may have left locks held."""


class SharedState(State):
    """State that mirrors the interpreter, such as patches and listeners. A sandbox keeps it."""

    @classmethod
    def get(cls) -> Self:
        states = _current.shared
        state: Self = states.get(cls) or states.setdefault(cls, cls())
        return state


class Process:
    """Holds every state. In a sandbox, ``outer`` is the process that this one stands in for."""

    def __init__(self, outer: Process | None = None) -> None:
        self.outer = outer
        self.states: dict[type, Any] = {}
        self.shared: dict[type, Any] = outer.shared if outer else {}

    def in_force(self) -> list[State]:
        return [*self.shared.copy().values(), *self.states.copy().values()]

    def everything(self) -> list[State]:
        """Returns the states in force, and those that will be again when the sandboxes end."""
        return [*self.outer.everything(), *self.states.copy().values()] if self.outer else self.in_force()


_current = Process()


@contextlib.contextmanager
def new_machine() -> Iterator[None]:
    """Runs the block, in every thread, with all state new except the shared states."""
    global _current
    outer, _current = _current, Process(_current)
    try:
        yield
    finally:
        _current = outer


def note_use(key: str) -> None:
    """Tells every state that the record with this key was written or used."""
    for state in _current.in_force():
        state.on_use(key)


def _call_all(steps: list[Callable[[], object]]) -> None:
    """Calls the steps in order. One that raises does not stop the others."""
    with contextlib.ExitStack() as stack:
        for step in reversed(steps):
            stack.callback(step)


def _save_and_wait(explicit: bool) -> None:
    def each(hook: str) -> None:
        # Listed anew for each hook, since saving may open the stores.
        _call_all([functools.partial(getattr(state, hook), explicit) for state in _current.in_force()])

    _call_all([lambda: each("save"), lambda: each("wait")])


def flush() -> None:
    """Returns once all that was compiled is saved and uploaded, or the remote store has failed."""
    _save_and_wait(explicit=True)


def _broadcast(hook: str) -> None:
    _call_all([getattr(state, hook) for state in _current.everything()])


class _WorkerExit(SharedState):
    def __init__(self) -> None:
        self.is_hooked = False

    def after_fork(self) -> None:
        self.is_hooked = False


def save_when_worker_ends() -> None:
    """Makes a child of multiprocessing save as other processes do. It ends without running exit hooks."""
    state = _WorkerExit.get()
    if not state.is_hooked:
        state.is_hooked = True
        processes: Any = sys.modules.get("multiprocessing.process")
        if processes is not None and processes.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, functools.partial(_save_and_wait, explicit=False), exitpriority=0)


class _Actions(SharedState):
    def __init__(self) -> None:
        self.done: set[object] = set()
        self.locks: dict[object, threading.RLock] = {}

    def after_fork(self) -> None:
        self.locks = {}


def once(action: Callable[[], None]) -> Callable[[], None]:
    """Makes a function act at its first call only. Other threads wait for that call, and a failure is tried again."""

    @functools.wraps(action)
    def act() -> None:
        actions = _Actions.get()
        if action not in actions.done:
            with actions.locks.setdefault(action, threading.RLock()):
                if action not in actions.done:
                    action()
                    actions.done.add(action)

    return act


def done_once() -> list[Any]:
    """Returns the actions that ``once`` has carried out."""
    return list(_Actions.get().done)


atexit.register(_call_all, [lambda: _save_and_wait(explicit=False), lambda: _broadcast("at_exit")])
if hasattr(os, "register_at_fork"):  # Windows has no fork. There preheat leaves everything to torch.compile.
    os.register_at_fork(
        before=lambda: _broadcast("before_fork"),
        after_in_parent=lambda: _broadcast("after_fork_in_parent"),
        after_in_child=lambda: _broadcast("after_fork"),
    )
