"""A profile as a file of JSON that a person can edit. docs/formats.md describes it."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from preheat import atomic
from preheat.profile import model, sections
from preheat.profile.model import FrameProfile, Profile
from preheat.profile.sections import ProfileError

__all__ = ["MAX_BYTES", "ProfileError", "decode", "encode", "read", "within_limit", "write"]

MAX_BYTES = 64 * 10**6
_WHOLE_RUNS = 16
# The levels of a file that get a line for each item: the top, the frames, a frame, its runs, a run, its signatures.
_LEVELS: Any = {"frames": [{"inputs": {}, "recompiles": [None], "runs": {None: {"signatures": [None]}}}]}


def _laid_out(text: bytes | msgspec.Raw, levels: Any, indent: str = "") -> str:
    """Returns JSON with each input and each signature on a line of its own."""
    inner = indent + "  "
    if levels is None or len(text) == 2:
        return str(msgspec.json.format(text, indent=0), "utf-8")
    if isinstance(levels, list):
        lines = [inner + _laid_out(it, levels[0], inner) for it in msgspec.json.decode(text, type=list[msgspec.Raw])]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    lines = [
        f"{inner}{json.dumps(key)}: {_laid_out(it, levels.get(key, levels.get(None)), inner)}"
        for key, it in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def within_limit(profile: Profile, text_of: Callable[[Profile], bytes]) -> bytes | None:
    """Returns a profile's text. To stay within the limit, its older runs are abridged, and then all of them."""
    for whole_runs in (model.MAX_RUNS, _WHOLE_RUNS, 0):
        if len(text := text_of(profile.abridged(whole_runs))) <= MAX_BYTES:
            return text
    return None


def _text_of(profile: Profile) -> bytes:
    compact = sections.as_json(sections.sections_of(profile.frames), profile.job, profile.tag)
    # Laying out is slow, and only makes it longer.
    return compact if len(compact) > MAX_BYTES else (_laid_out(compact, _LEVELS) + "\n").encode()


def encode(profile: Profile) -> bytes:
    if (text := within_limit(profile, _text_of)) is None:
        raise ProfileError(f"the profile is over the limit of {MAX_BYTES // 10**6} MB")
    return text


def decode(data: bytes) -> Profile:
    file, parts = sections.cut(data), collections.defaultdict(list)
    for index, section in enumerate(file.frames):
        place = f"frames[{index}]"
        head, texts = sections.without_runs(section, place), sections.runs_in(section, place)
        runs = {name: sections.run_of(text, f'{place}.runs["{name}"]') for name, text in texts.items()}
        parts[section.identity].append(FrameProfile(head.inputs, runs, head.recompiles))
    return Profile({identity: FrameProfile().join(*each) for identity, each in parts.items()}, file.job, file.tag)


def read(file: str | os.PathLike[str]) -> Profile:
    """Returns the profile in a JSON file. Raises ProfileError, naming the place, if it is not one."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ProfileError(f"it is over the limit of {MAX_BYTES // 10**6} MB for a profile")
        return decode(data)
    except (OSError, ProfileError) as error:
        raise ProfileError(f"{os.fspath(file)}: {getattr(error, 'strerror', error)}") from None


def write(profile: Profile, file: str | os.PathLike[str]) -> None:
    """Writes a profile as JSON. A file that is there already is replaced whole or not at all."""
    target = Path(file)
    try:
        data = encode(profile)
        if target.exists() and not target.is_file():
            target.write_bytes(data)
            return
        with atomic.replacing(target.resolve()) as temporary:
            temporary.write_bytes(data)
    except (OSError, ProfileError) as error:
        raise ProfileError(f"{os.fspath(file)}: {getattr(error, 'strerror', error)}") from None
