"""Artifact kinds: preheat's own, and those that users add."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from preheat.bundle.errors import KindError
from preheat.process import SharedState

BUILT_IN = ("entries", "graphs", "kernels", "autotune", "profiles", "trials", "quarantine", "declined")
_RESERVED = ("artifacts", "blobs", "jobs", "signatures")


@dataclass(frozen=True)
class ArtifactKind:
    name: str
    encode: Callable[[Any], bytes]
    restore: Callable[[str, bytes], object]

    def encoded(self, content: object) -> bytes:
        data: object = self.encode(content)
        if not isinstance(data, bytes):
            raise KindError(f"{self.name} artifacts must be bytes once encoded, not {type(data).__name__}")
        return data


class UserKinds(SharedState):
    def __init__(self) -> None:
        self.by_name: dict[str, ArtifactKind] = {}


def _unchanged(content: Any) -> Any:
    return content


def register_kind(
    name: str, *, restore: Callable[[str, bytes], object], encode: Callable[[Any], bytes] = _unchanged
) -> None:
    """Adds a kind of artifact.

    ``encode(content)`` turns what is given to ``record()`` into bytes. ``restore(key, data)`` gets them back.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise KindError(f"a kind cannot be named {name!r}: use lower-case letters, digits and underscores")
    if name in (*kinds(), *_RESERVED):
        raise KindError(f"the kind {name!r} is already registered")
    if not callable(restore) or not callable(encode):
        raise KindError(f"encode and restore of the kind {name!r} must be functions")
    UserKinds.get().by_name[name] = ArtifactKind(name, encode, restore)


def kinds() -> tuple[str, ...]:
    """Returns the names of all artifact kinds, built in and registered."""
    return (*BUILT_IN, *UserKinds.get().by_name)


def require_known(names: Iterable[str], also: Iterable[str] = ()) -> None:
    known = dict.fromkeys([*kinds(), *also])
    for name in names:
        if name not in known:
            raise KindError(f"there is no artifact kind {name!r}; the kinds are {', '.join(known)}")


def user_kind(name: str) -> ArtifactKind:
    if name in BUILT_IN:
        raise KindError(f"{name} are recorded and restored by preheat itself")
    if name not in (added := UserKinds.get().by_name):
        raise KindError(f"the artifact kind {name!r} is not registered; call preheat.bundle.register_kind() first")
    return added[name]
