"""What preheat raises."""

from __future__ import annotations


class PreheatError(Exception):
    """Base of every error that preheat raises itself."""


class SettingsError(PreheatError, ValueError):
    """A setting has an unknown name or a value that cannot be used."""


class CacheMiss(PreheatError):
    """No stored entry fits a frame, and ``on_miss`` is ``"error"``."""


class PreheatWarning(UserWarning):
    """Something cost time, but not the answer. Raised as an error when ``strict`` is set."""


class StoreError(PreheatError):
    """A store cannot be used."""


class Damaged(StoreError):
    """Stored bytes are missing, or are not what their name says."""


class NewerFormat(StoreError):
    """Stored bytes are whole, but were written by a later release."""


class NewerRules(NewerFormat):
    """A record is of a later recorder, or requires a feature that this release does not know."""


class NotReplayable(PreheatError):
    """A result depends on something that another process could not check. The message says what."""


class NotLean(PreheatError):
    """A graph needs torch's own loader. The message says for what."""


class Gone(Damaged):
    """A record was listed, and then evicted or lost with the remote store. No store is the worse for it."""


class Untrusted(StoreError):
    """``trusted_keys`` is set, and none of them has signed a record."""


class RemoteFault(StoreError):
    """The remote store failed. ``cause`` names the counter. The message never holds a credential."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause = str(cause)

    def __str__(self) -> str:
        return str(self.args[1])


class SigningError(PreheatError):
    """A key cannot be read, written or used."""
