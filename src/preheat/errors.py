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


class NotReplayable(PreheatError):
    """A result depends on something that another process could not check. The message says what."""
