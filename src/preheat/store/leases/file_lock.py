"""A lease's lock in a folder.

``flock`` cannot be taken from a stopped process, and does not reach across every network file system. So each turn at
a key is a file, ``leases/<key>/<number>.v1``, and whoever creates the next number holds the lease. The holder touches
its file as a heartbeat, and at the end writes one word to it: ``clean`` or ``failed``.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from preheat.store.directory import LEASES, DirectoryStore
from preheat.store.leases.lease import Claim

_SUFFIX = ".v1"
_CLEAN, _FAILED = b"clean", b"failed"
_POLL_SECONDS = 0.05
# Ended turns are kept this far back, for waiters that are slow to look.
_KEPT_TURNS = 64
# How far the clocks of machines that share a folder may differ.
_CLOCK_SKEW_SECONDS = 60.0


class FileLock:
    def __init__(self, store: DirectoryStore, name: str, expiry: float) -> None:
        self._store = store
        self._folder = store.root / LEASES / name
        self._expiry = expiry
        self._awaited: int | None = None
        self._mine = 0
        self._last_beat: tuple[int, int] | None = None
        self._last_beat_seen = 0.0

    def _file(self, turn: int) -> Path:
        return self._folder / f"{turn}{_SUFFIX}"

    def _read(self, turn: int) -> tuple[bytes, int]:
        try:
            # Opening makes an NFS client ask the server, where stat would answer from its cache.
            with self._file(turn).open("rb") as file:
                return file.read(16), os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return _FAILED, 0
        except PermissionError:
            # Another user has only just made it, or has a release that leaves it under that user's umask.
            info = self._file(turn).stat()
            return {0: b"", len(_CLEAN): _CLEAN}.get(info.st_size, _FAILED), info.st_mtime_ns

    def _is_alive(self, turn: int, beat: int) -> bool:
        if self._last_beat != (turn, beat):
            self._last_beat, self._last_beat_seen = (turn, beat), time.monotonic()
        age = time.time() - beat / 1e9 - (_CLOCK_SKEW_SECONDS if self._store.shared else 0)
        return max(age, time.monotonic() - self._last_beat_seen) < self._expiry

    def claim(self) -> Claim:
        self._store.make_folder(self._folder)
        stems = (name.removesuffix(_SUFFIX) for name in os.listdir(self._folder))
        last = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        while True:
            word, beat = self._read(last)
            if self._awaited is not None:
                earlier = (self._read(turn)[0] for turn in range(max(self._awaited, last - _KEPT_TURNS), last))
                if word == _CLEAN or _CLEAN in earlier:
                    return Claim.DONE
            if not word and self._is_alive(last, beat):
                self._awaited = self._awaited or last
                return Claim.BUSY
            last += 1
            try:
                with open(os.open(self._file(last), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                    self._store.share(file.fileno())
            except FileExistsError:
                self._awaited = self._awaited or last
                continue
            self._mine = last
            with contextlib.suppress(OSError):
                self._file(last - _KEPT_TURNS).unlink()
            return Claim.TAKEN

    def pause(self, seconds: float) -> None:
        time.sleep(min(seconds, _POLL_SECONDS))

    def renew(self) -> None:
        os.utime(self._file(self._mine))

    def release(self, clean: bool) -> None:
        self._file(self._mine).write_bytes(_CLEAN if clean else _FAILED)
