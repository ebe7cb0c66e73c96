"""Profiles in a store.

Each process writes a record of its own under the job's key and replaces it as it goes on, so no writer ever reads,
changes and writes back. Readers merge what they find.

A record holds its profile twice: whole, and *abridged* to a few signatures for each run. A serving process merges old
records by putting their abridged runs side by side, which takes no parsing, and it reads within a budget.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import zstandard

from preheat.entry.digest import of_inputs
from preheat.entry.records import Record
from preheat.errors import Damaged, StoreError
from preheat.profile import file, history, sections
from preheat.profile.model import Profile
from preheat.profile.pacing import paced, rest
from preheat.profile.sections import ProfileError, Section
from preheat.store.cache import Cache

# Past the first number of records, all are merged but the latest few that would lose by it.
_MOST_RECORDS = 32
_WHOLE_RECORDS = 16
# Bytes of JSON that a serving process may cut into sections: abridged, and whole. And those that it may parse.
_MOST_CUT = 8 * 10**6
_MOST_CUT_WHOLE = 2 * 10**6
_MOST_PARSED = 250_000
# An earlier release's record of this size counts as abridged.
_SMALL = 64_000


class ProfileRecord(Record, frozen=True, kw_only=True):
    kind = "profiles"
    job: str
    tag: str
    # The process that wrote it; empty if it was imported or merged.
    run: str = ""
    # The profile's JSON, as one Zstandard frame.
    content: bytes
    # The same, abridged. Empty if the content is that already, and None in a record of an earlier release.
    abridged: bytes | None = None

    @property
    def shortest(self) -> bytes:
        return self.abridged or self.content


class Trial(Record, frozen=True, kw_only=True):
    """Says that a static variant was timed and was no faster than the general one, so it need not be built again."""

    kind = "trials"
    speed_up: float


def _size(packed: bytes) -> int:
    with contextlib.suppress(zstandard.ZstdError):
        return zstandard.frame_content_size(packed)
    return -1


def _is_unwieldy(record: ProfileRecord) -> bool:
    return record.abridged is None and _size(record.content) > _SMALL


def _newest_first(records: Mapping[str, ProfileRecord]) -> list[str]:
    """Returns the keys: of imported and merged records, and then of runs by their start."""
    return sorted(records, key=lambda key: (not records[key].run, records[key].run, key), reverse=True)


def _within(room: int, packed: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns those that fit in the room, in order."""
    found = {}
    for key, each in packed.items():
        if (size := max(_size(each), 0)) <= room:
            found[key], room = each, room - size
    return found


class ProfileStore:
    """Reads and writes the profile of one job and tag.

    What cannot be read is passed over. It is given to ``on_fault``, or else noted in ``faults``.
    """

    def __init__(self, cache: Cache, job: str, tag: str, on_fault: Callable[[StoreError], None] | None = None) -> None:
        self.cache = cache
        self.job = job
        self.tag = tag
        self.lookup = of_inputs(job, tag)
        self.faults: list[StoreError] = []
        self._on_fault = on_fault or self.faults.append

    def keys(self, fetch: bool = True) -> list[str]:
        if fetch:
            self.cache.fetch(ProfileRecord, self.lookup)
        return self.cache.store.list(f"{ProfileRecord.kind}/{self.lookup}")

    def _records(self) -> dict[str, ProfileRecord]:
        listing = self.cache.find(ProfileRecord, self.lookup)
        for fault in listing.faults:
            self._on_fault(fault)
        return {key: listing.records[key] for key in _newest_first(listing.records)}

    def unreadable(self, error: Exception) -> None:
        self._on_fault(Damaged(f"a profile of the job {self.job} cannot be read: {error}"))

    def _cut(self, packed: Mapping[str, bytes]) -> dict[str, list[Section]]:
        found = {}
        for key, each in paced(packed.items()):
            try:
                if not 0 <= _size(each) <= file.MAX_BYTES:
                    raise ProfileError("it claims an impossible size")
                text = zstandard.ZstdDecompressor().decompress(each)
                rest()
                found[key] = sections.cut(text).frames
            except (zstandard.ZstdError, ProfileError) as error:
                self.unreadable(error)
        return found

    def _sections(self, packed: Mapping[str, bytes]) -> list[Section]:
        return [it for each in self._cut(packed).values() for it in each]

    def sections(self, whole: bool, without_run: str | None) -> tuple[list[Section], list[Section]]:
        """Returns the sections of the records, and those that have more detail on the same runs."""
        records = {key: it for key, it in self._records().items() if it.run != without_run}
        if whole:
            return self._sections({key: it.content for key, it in records.items()}), []
        shortest = _within(_MOST_CUT, {key: it.shortest for key, it in records.items()})
        # What an earlier release has merged may be all that there is, so it is read at any size.
        older = {key: it.content for key, it in records.items() if it.abridged is None and not it.run}
        details = _within(_MOST_CUT_WHOLE, {key: it.content for key, it in records.items() if it.abridged})
        return self._sections(shortest | older), self._sections(details)

    def load(self) -> Profile:
        """Returns the whole profile, from the remote store too."""
        self.keys()
        return Profile(dict(open_lazily([self], whole=True).frames), self.job, self.tag)

    def _packed(self, found: Iterable[Section]) -> bytes:
        text = sections.as_json(found, self.job, self.tag)
        rest()
        return zstandard.compress(text, 1)

    def add(self, profile: Profile, run: str = "", share: bool = True) -> str:
        def text_of(each: Profile) -> bytes:
            return sections.as_json(sections.sections_of(each.frames), self.job, self.tag)

        abridged, whole = profile.abridged(0), file.within_limit(profile, text_of)
        if whole is not None and len(whole) <= history.MAX_BYTES and abridged == profile:
            return self._publish(zstandard.compress(whole), b"", run, share)
        short = self._packed(history.merged(sections.sections_of(abridged.frames), self.unreadable))
        content, extra = (short, b"") if whole is None else (zstandard.compress(whole), short)
        return self._publish(content, extra, run, share)

    def _publish(self, content: bytes, abridged: bytes, run: str, share: bool) -> str:
        record = ProfileRecord(job=self.job, tag=self.tag, run=run, content=content, abridged=abridged)
        return self.cache.publish(self.lookup, record, {}, share=share)

    def compact(self, share: bool) -> None:
        """Merges old records into one if there are many. Its work is bounded, and it parses no signature.

        This is safe beside other writers: the merged record is stored before any is removed, and a run counts once.
        """
        if len(self.keys(fetch=False)) <= _MOST_RECORDS:
            return
        records = {key: it for key, it in self._records().items() if not _is_unwieldy(it)}
        for key in [key for key, it in records.items() if it.abridged][:_WHOLE_RECORDS]:
            del records[key]
        parts = self._cut(_within(_MOST_CUT, {key: it.shortest for key, it in records.items()}))
        if len(parts) > 1:
            merged = history.merged((it for each in parts.values() for it in each), self.unreadable)
            for key in paced(parts.keys() - {self._publish(self._packed(merged), b"", "", share)}):
                self.cache.retire(key, share=share)

    def abridge_older(self) -> None:
        """Writes an earlier release's large records anew, so that a serving process can merge them. It is slow."""
        for key, record in self._records().items():
            if _is_unwieldy(record) and (found := self._sections({key: record.content})):
                self.add(Profile(dict(history.StoredFrames(found, self.unreadable))), record.run)
                self.cache.retire(key)

    def clear(self, but: str = "") -> int:
        self.keys()
        keys = self.cache.find(ProfileRecord, self.lookup).records.keys() - {but}
        for key in keys:
            self.cache.retire(key)
        return len(keys)


def open_lazily(stores: Sequence[ProfileStore], whole: bool, without_run: str | None = None) -> Profile:
    """Returns the merged profile of records that are local or were fetched. A frame is parsed at its first use.

    Unless ``whole`` is set, a large profile is read within a serving process's budget.
    """
    read = [store.sections(whole, without_run) for store in stores]
    found, details = ([it for each in read for it in each[part]] for part in (0, 1))
    return Profile(history.StoredFrames(found, stores[0].unreadable, details, None if whole else _MOST_PARSED))


def jobs_in(cache: Cache) -> list[tuple[str, str]]:
    return sorted({(record.job, record.tag) for _, record in cache.every(ProfileRecord)})
