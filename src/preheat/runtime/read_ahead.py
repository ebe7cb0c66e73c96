"""Reads the entries that this job has used before, on a thread, while the program is still loading its model.

It reads, decodes and compiles, and runs nothing, so it needs no trust in the store. A lookup still picks the entry.
"""

from __future__ import annotations

import contextlib
import threading

from preheat import settings
from preheat.bundle.schema import Use
from preheat.entry import records, target
from preheat.entry.digest import of_inputs
from preheat.entry.records import Body, Entry
from preheat.host import jobs
from preheat.notices import logger
from preheat.replay.guards.paths import compile_ahead
from preheat.replay.lookup import DecodedBodies
from preheat.store.base import store_kind
from preheat.store.directory import DirectoryStore, default_folder
from preheat.store.objects import blob_key, open_blob, open_record

_MOST_LISTED = 512
_MOST_ENTRIES = 16


def read(store: DirectoryStore, job: str, bodies: DecodedBodies) -> None:
    uses = map(store.item, store.list(f"{Use.kind}/{of_inputs(job)}")[:_MOST_LISTED])
    latest = [it.key for it in sorted(uses, key=lambda it: -it.last_used)]
    used = (open_record(store.get(key) or b"", key, Use).used for key in latest)
    for key in [each for each in used if store_kind(each) == Entry.kind][:_MOST_ENTRIES]:
        if (stored := store.get(key)) is None or (entry := open_record(stored, key, Entry)).body is None:
            continue
        # The other blobs are read for the system's cache alone, which counts on a cold disk or a network's.
        blobs = {digest: store.get(blob_key(digest)) for digest in entry.blobs if digest != entry.parts}
        if entry.recorder == records.RECORDER and (body := blobs.get(entry.body)):
            bodies.by_digest[entry.body] = decoded = records.unpack(open_blob(body, entry.body), Body)
            compile_ahead(decoded.guards.paths)
        for name in entry.target.libraries:
            target.has_symbol_version(name)


def start() -> None:
    bodies = DecodedBodies.get()

    def run() -> None:
        try:
            wanted = settings.as_they_stand()
            if not wanted.disable:
                store = DirectoryStore(wanted.dir or default_folder(), wanted.trust_dir)
                read(store, wanted.job or jobs.likely_name(), bodies)
        except Exception:  # The lookup meets the same fault, and reports it.
            logger.debug("nothing more is read ahead", exc_info=True)

    # No thread can be started at the system's limit.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=run, name="preheat-read-ahead", daemon=True).start()
