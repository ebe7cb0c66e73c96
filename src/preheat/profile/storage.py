"""Profiles in a store.

Each process writes a record of its own under the job's key and replaces it as it goes on, so no writer ever reads,
changes and writes back. Readers merge what they find.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import zstandard

from preheat.entry.digest import of_inputs
from preheat.entry.records import Record
from preheat.errors import Damaged, StoreError
from preheat.profile import file
from preheat.profile.model import Profile, merge
from preheat.store.cache import Cache

_MOST_RECORDS = 32


class ProfileRecord(Record, frozen=True, kw_only=True):
    kind = "profiles"
    job: str
    tag: str
    # The process that wrote it; empty if it was imported or merged.
    run: str = ""
    # The profile's JSON, as one Zstandard frame.
    content: bytes


class Trial(Record, frozen=True, kw_only=True):
    """Says that a static variant was timed and was no faster than the general one, so it need not be built again."""

    kind = "trials"
    speed_up: float


def _opened(record: ProfileRecord) -> Profile:
    try:
        if not 0 <= zstandard.frame_content_size(record.content) <= file.MAX_BYTES:
            raise file.ProfileError("it claims an impossible size")
        return file.decode(zstandard.ZstdDecompressor().decompress(record.content))
    except (zstandard.ZstdError, file.ProfileError) as error:
        raise Damaged(f"a profile of the job {record.job} cannot be read: {error}") from None


class ProfileStore:
    """Reads and writes the profile of one job and tag. What cannot be read is passed over, and noted in ``faults``."""

    def __init__(self, cache: Cache, job: str, tag: str) -> None:
        self.cache = cache
        self.job = job
        self.tag = tag
        self.lookup = of_inputs(job, tag)
        self.faults: list[StoreError] = []

    def _records(self, fetch: bool) -> dict[str, ProfileRecord]:
        if fetch:
            self.cache.fetch(ProfileRecord, self.lookup)
        listing = self.cache.find(ProfileRecord, self.lookup)
        self.faults += listing.faults
        return listing.records

    def _readable(self, records: Mapping[str, ProfileRecord]) -> dict[str, Profile]:
        profiles = {}
        for key, record in records.items():
            try:
                profiles[key] = _opened(record)
            except Damaged as fault:
                self.faults.append(fault)
        return profiles

    def load(self, without_run: str | None = None) -> Profile:
        records = {key: it for key, it in self._records(fetch=True).items() if it.run != without_run}
        return replace(merge(*self._readable(records).values()), job=self.job, tag=self.tag)

    def add(self, profile: Profile, run: str = "", share: bool = True) -> str:
        data = file.encode(replace(profile, job=self.job, tag=self.tag))
        if len(data) > file.MAX_BYTES:
            raise StoreError(f"the profile of the job {self.job} has outgrown its limit; run `preheat profile reset`")
        record = ProfileRecord(job=self.job, tag=self.tag, run=run, content=zstandard.compress(data))
        return self.cache.publish(self.lookup, record, {}, share=share)

    def compact(self, share: bool) -> None:
        """Merges the records into one if there are many.

        This is safe beside other writers: the merged record is stored before any is removed, and a run counts once.
        """
        if len(self.cache.store.list(f"{ProfileRecord.kind}/{self.lookup}")) > _MOST_RECORDS:
            parts = self._readable(self._records(fetch=False))
            whole = self.add(merge(*parts.values()), share=share)
            for key in parts.keys() - {whole}:
                self.cache.retire(key, share=share)

    def clear(self, but: str = "") -> int:
        keys = self._records(fetch=True).keys() - {but}
        for key in keys:
            self.cache.retire(key)
        return len(keys)


def jobs_in(cache: Cache) -> list[tuple[str, str]]:
    return sorted({(record.job, record.tag) for _, record in cache.every(ProfileRecord)})
