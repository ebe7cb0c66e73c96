"""Finds damage in a store."""

from __future__ import annotations

from dataclasses import dataclass, field

from preheat.entry.records import Record
from preheat.errors import Damaged, NewerFormat
from preheat.store.base import Store
from preheat.store.objects import BLOBS, blob_key, digest_in, open_blob, open_record
from preheat.store.signing import SIGNATURES, is_signature


@dataclass
class Findings:
    checked: int = 0
    newer: int = 0
    damaged: dict[str, str] = field(default_factory=dict)


def verify(store: Store) -> Findings:
    findings = Findings()
    whole: dict[str, bool] = {}

    def blob_is_whole(key: str) -> bool:
        if key not in whole:
            stored = store.get(key)
            whole[key] = stored is not None
            try:
                if stored is not None:
                    open_blob(stored, digest_in(key))
            except Damaged as fault:
                whole[key] = False
                findings.damaged[key] = str(fault)
        return whole[key]

    for item in store.scan():
        findings.checked += 1
        if item.key.startswith(f"{BLOBS}/"):
            blob_is_whole(item.key)
        elif (stored := store.get(item.key)) is None:
            continue
        elif item.key.startswith(f"{SIGNATURES}/"):
            if not is_signature(stored):
                findings.damaged[item.key] = "it is not a signature"
        else:
            try:
                # Blobs are fetched by name, not from the scan, which may have passed them before a writer came.
                lost = [
                    name for name in open_record(stored, item.key, Record).blobs if not blob_is_whole(blob_key(name))
                ]
                if lost:
                    findings.damaged[item.key] = f"it needs blob {lost[0][:12]}, which is missing or damaged"
            except Damaged as fault:
                findings.damaged[item.key] = str(fault)
            except NewerFormat:
                findings.newer += 1
    return findings
