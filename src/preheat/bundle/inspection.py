"""Says what a bundle holds, and whether its code will run on this machine."""

from __future__ import annotations

import importlib
from typing import Any

from preheat import settings
from preheat.bundle import megacache, summary, unpacker
from preheat.bundle.container import Reader
from preheat.bundle.errors import BundleError
from preheat.bundle.exporter import verifier
from preheat.bundle.schema import Outline, keys_of
from preheat.bundle.summary import Summary
from preheat.bundle.unpacker import Source
from preheat.entry.records import Entry, unconfirmed, unknown_rules
from preheat.errors import SigningError
from preheat.store.base import store_kind


def _threads_of(entry: Outline) -> int | None:
    from preheat.replay.identity.ambient import THREADS

    text = entry.ambient.get(THREADS, "")
    return int(text) if text.isdecimal() and len(text) < 9 else None


def _problems_of(entry: Outline) -> list[str]:
    from preheat.replay.devices import machine

    torch: Any = importlib.import_module("torch")
    problems = machine.shortfalls(entry.target) if entry.target else []
    problems += filter(None, [unknown_rules(entry)])
    if (threads := _threads_of(entry)) not in (None, torch.get_num_threads()):
        problems.append(
            f"it was built for a thread count of {threads}, and the default here is {torch.get_num_threads()} "
            "(with the `target` setting, code runs with any)"
        )
    return problems


def inspect(source: Source) -> Summary:
    """Checks a bundle without running any of it. Returns what it holds, and whether it will run on this machine."""
    problems = []
    with unpacker.opened(source) as stream, unpacker.refusing(source):
        if megacache.is_mega_cache(stream):
            raise BundleError("it is a Mega-Cache file, and no preheat bundle; `import --mega-cache` takes those")
        reader = Reader(stream)
        try:
            signed_by = unpacker.signer_of(reader)
        except SigningError as error:
            signed_by = f"a key that cannot be checked here ({error})"
        bundle = unpacker.check(reader, settings.current().max_size)
    if (trusted := verifier()) is not None:
        try:
            unpacker.require_signature(reader, trusted)
        except BundleError as error:
            problems.append(str(error))
    builds = summary.builds_in(bundle, _threads_of, _problems_of)
    problems += summary.why_not(builds)
    jobs = sorted({outline.job for outline in bundle.records.values() if outline.job})
    sizes = (reader.file_size, reader.unpacked_size)
    entries = {key: it for key, it in bundle.records.items() if store_kind(key) == Entry.kind}
    counts = len(unconfirmed(entries)), sum("freezing" in it.requires for it in entries.values())
    return Summary(keys_of(bundle.records), jobs, builds, *sizes, signed_by, not problems, problems, *counts)
