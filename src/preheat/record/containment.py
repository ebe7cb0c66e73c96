"""Keeps a failure to store from becoming a failure to compile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from preheat.errors import NotReplayable, StoreError
from preheat.notices import logger


class Containment:
    def __init__(self) -> None:
        # Why the frame cannot be stored, if it cannot.
        self.refusal = ""
        # Raised later, outside Dynamo, which would wrap a strict warning in errors of its own.
        self.errors: list[Exception] = []

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    @contextlib.contextmanager
    def step(self, required: bool = True) -> Iterator[None]:
        """The one boundary of the cold path. ``required`` says whether the entry needs this step."""
        try:
            yield
        except NotReplayable as reason:
            logger.debug("not stored", exc_info=True)
            if required:
                self.refuse(str(reason))
        except RecursionError:
            if required:
                self.refuse("it reads data that holds itself, or is nested too deeply to be checked")
        except Exception as error:
            logger.debug("a step of storing failed", exc_info=True)
            self.errors.append(error)
            if required:
                own = isinstance(error, OSError | StoreError)
                self.refuse("the store could not be used" if own else f"preheat failed with {type(error).__name__}")
