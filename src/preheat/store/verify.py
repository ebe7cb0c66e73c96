"""Finds damage in a store. A file in a folder is read piece by piece, since damage can have any size."""

from __future__ import annotations

import hashlib
import io
from dataclasses import dataclass, field
from typing import BinaryIO

from preheat.entry.records import Record
from preheat.errors import Damaged, NewerFormat
from preheat.store.base import Store
from preheat.store.directory import DirectoryStore
from preheat.store.objects import BLOBS, blob_key, check_blob, digest_in, open_record
from preheat.store.signing import SIGNATURES, is_signature

# Longer than any signature.
_PIECE_BYTES = 2**20


@dataclass
class Findings:
    checked: int = 0
    newer: int = 0
    damaged: dict[str, str] = field(default_factory=dict)


def _stream(store: Store, key: str) -> BinaryIO | None:
    if isinstance(store, DirectoryStore):
        return store.stream(key)
    return None if (stored := store.get(key)) is None else io.BytesIO(stored)


def _record(stream: BinaryIO, key: str) -> Record:
    digest = hashlib.sha256()
    while piece := stream.read(_PIECE_BYTES):
        digest.update(piece)
    if digest.hexdigest() != digest_in(key):
        raise Damaged(f"record {digest_in(key)[:12]} does not match its digest")
    stream.seek(0)
    return open_record(stream.read(), key, Record)


def verify(store: Store) -> Findings:
    findings = Findings()
    whole: dict[str, bool] = {}

    def blob_is_whole(key: str) -> bool:
        if key not in whole:
            whole[key] = False
            if (stream := _stream(store, key)) is not None:
                try:
                    with stream:
                        check_blob(stream, digest_in(key))
                    whole[key] = True
                except Damaged as fault:
                    findings.damaged[key] = str(fault)
        return whole[key]

    def check(key: str, stream: BinaryIO) -> None:
        if key.startswith(f"{SIGNATURES}/"):
            if not is_signature(stream.read(_PIECE_BYTES)):
                raise Damaged("it is not a signature")
        # Blobs are fetched by name, not from the scan, which may have passed them before a writer came.
        elif lost := [name for name in _record(stream, key).blobs if not blob_is_whole(blob_key(name))]:
            raise Damaged(f"it needs blob {lost[0][:12]}, which is missing or damaged")

    for item in store.scan():
        findings.checked += 1
        if item.key.startswith(f"{BLOBS}/"):
            blob_is_whole(item.key)
        elif (stream := _stream(store, item.key)) is not None:
            try:
                with stream:
                    check(item.key, stream)
            except Damaged as fault:
                findings.damaged[item.key] = str(fault)
            except NewerFormat:
                findings.newer += 1
    return findings
