"""A store in a folder: one file per key, under ``<folder>/v1/``.

A file's modification time is when it was last used. ``v1/usage`` tells the store's size without a scan: it is a row
of 64-bit little-endian numbers, the size at the last collection and then that of each file written since.
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from preheat import atomic
from preheat.errors import StoreError
from preheat.store.base import Item, checked, is_key

LAYOUT = "v1"
LEASES = "leases"
_USAGE = "usage"
_SIZE = struct.Struct("<Q")
_MAX_SIZES = 2**14


def default_folder() -> Path:
    """Returns the user's cache folder, or a temporary one for a user with no home to write to."""
    import platformdirs

    with contextlib.suppress(RuntimeError, KeyError, OSError):
        folder = Path(platformdirs.user_cache_dir("preheat"))
        homeless = "XDG_CACHE_HOME" not in os.environ and not os.path.isdir(os.path.expanduser("~"))
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if folder.is_absolute() and not homeless and (nearest == folder or os.access(nearest, os.W_OK)):
            return folder
    return Path(tempfile.gettempdir(), f"preheat-{os.getuid()}")


def _is_own_group(group_id: int) -> bool:
    """Returns whether a group is this user's alone. Many systems give each user one, and let it write."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and not group.gr_mem


def distrust(folder: Path) -> str | None:
    """Returns how someone else could put code into this store, or None if nobody could."""
    for path in (folder, folder / LAYOUT):
        try:
            info = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if info.st_uid not in (os.geteuid(), 0):
            return f"{path} belongs to another user"
        if info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and not _is_own_group(info.st_gid)):
            return f"other users can write to {path}"
    return None


def is_on_pod_volume(folder: Path) -> bool:
    """Returns whether a folder looks to be on a volume that Kubernetes gives to a pod's ``fsGroup`` at each mount."""
    marks = stat.S_ISGID | stat.S_IWGRP
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return False
    infos = (path.stat() for path in (folder, *folder.parents) if os.path.exists(path))
    return any(info.st_mode & marks == marks and not _is_own_group(info.st_gid) for info in infos)


def _open_to_all(folder: Path) -> str | None:
    """Returns a complaint if every user can write to a shared store. Its owner and group are trusted."""
    for path in (folder, folder / LAYOUT):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if path.stat().st_mode & stat.S_IWOTH:
                return f"every user can write to {path}"
    return None


def is_writable(path: Path) -> bool:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


class DirectoryStore:
    """A store in a folder. Several users may write to a ``shared`` one, and new subfolders get its permissions."""

    def __init__(self, folder: str | os.PathLike[str], trusted: bool = False, shared: bool = False) -> None:
        self.folder = Path(folder)
        self.root = self.folder / LAYOUT
        self.shared = shared
        self._trusted = self._has_passed = trusted
        self._check_trust()

    def _check_trust(self) -> None:
        """Raises if others could write to the store. It checks until the store exists, since anyone may create it."""
        if self._has_passed:
            return
        exists = self.root.exists()
        if risk := (_open_to_all if self.shared else distrust)(self.folder):
            advice = "Make it private, or set trust_dir (PREHEAT_TRUST_DIR=1) if you trust them"
            if is_on_pod_volume(self.folder):
                advice = (
                    "Kubernetes' fsGroup opens a volume to its group at each mount, which undoes any chmod. "
                    "Set trust_dir (PREHEAT_TRUST_DIR=1) if you trust every pod that mounts the volume"
                )
            raise StoreError(f"{risk}, and a store holds code that preheat runs. {advice}")
        self._has_passed = exists

    def create(self) -> None:
        if not self.root.is_dir():
            # The top folder alone keeps others out, so that one chmod or a copy of its content shares a store.
            self.folder.mkdir(mode=0o775 if self.shared else 0o700, parents=True, exist_ok=True)
            self._check_trust()
            if self._make(self.root) and not self.shared:
                with open(self.root / _USAGE, "ab") as usage:
                    self.share(usage.fileno())

    def _mode_to_pass_on(self) -> int | None:
        """Returns the top folder's permissions if several users work in the store, whatever the umask of each."""
        if self.shared or self._trusted:
            mode = stat.S_IMODE(self.folder.stat().st_mode) & ~stat.S_ISVTX
            return mode if self.shared or mode & stat.S_IWGRP else None
        return None

    def share(self, descriptor: int) -> None:
        """Opens a new file to the store's other users. They need to write to it, to mark it as used."""
        with contextlib.suppress(OSError):
            if (mode := self._mode_to_pass_on()) is not None:
                os.fchmod(descriptor, 0o644 | mode & 0o022)

    def _make(self, folder: Path) -> bool:
        try:
            folder.mkdir(mode=0o755 if not self._trusted else 0o777)
        except FileExistsError:
            return False
        with contextlib.suppress(OSError):
            if (mode := self._mode_to_pass_on()) is not None:
                folder.chmod(mode)
        return True

    def make_folder(self, group: Path) -> None:
        if not group.is_dir():
            self.create()
            self._make(group.parent)
            self._make(group)

    def item(self, key: str) -> Item:
        info = (self.root / checked(key)).stat()
        return Item(key, info.st_size, info.st_mtime)

    def get(self, key: str) -> bytes | None:
        file = self.root / checked(key)
        self._check_trust()
        try:
            return file.read_bytes() if self._has_passed else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def stream(self, key: str) -> BinaryIO | None:
        """Opens an object to be read piece by piece. Returns None if there is none."""
        self._check_trust()
        try:
            return (self.root / checked(key)).open("rb") if self._has_passed else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes) -> None:
        self._check_trust()
        file = self.root / checked(key)
        # No fsync: whatever a crash tears fails its digest, and is written again.
        with atomic.replacing(file) as temporary, open(self._open_new(temporary), "wb") as stream:
            self.share(stream.fileno())
            stream.write(data)
        self._count(len(data))

    def _open_new(self, file: Path) -> int:
        while True:
            self.make_folder(file.parent)
            try:
                return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
            except FileNotFoundError:
                # Unless it is a dead link, a collection has just removed the empty folder.
                if file.parent.is_symlink():
                    raise

    def _count(self, size: int) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(self.root / _USAGE, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, _SIZE.pack(size))
            finally:
                os.close(descriptor)

    def estimated_size(self) -> int | None:
        """Returns the store's size without a scan, or None if it is time for one."""
        try:
            with (self.root / _USAGE).open("rb") as file:
                sizes = file.read(_MAX_SIZES * _SIZE.size + 1)
        except OSError:
            return None
        return None if len(sizes) % _SIZE.size else sum(size for (size,) in _SIZE.iter_unpack(sizes))

    def usage_mark(self) -> int:
        try:
            return (self.root / _USAGE).stat().st_size
        except OSError:
            return 0

    def note_size(self, size: int, mark: int) -> None:
        """Records the size that a scan found. What was written since ``mark``, when the scan began, stays counted."""
        file = self.root / _USAGE
        with contextlib.suppress(OSError):
            file.write_bytes(_SIZE.pack(size) + (file.read_bytes()[mark:] if file.exists() else b""))

    def touch(self, key: str) -> bool:
        file, now = self.root / checked(key), time.time_ns()
        try:
            try:
                os.utime(file, ns=(now, now))
            except PermissionError:
                # Only a file's owner may choose the time. Whoever can write to it may have the kernel's coarser one.
                os.utime(file)
        except OSError:
            return False
        return True

    def delete_unused(self, item: Item) -> bool:
        """Deletes an object, unless it has been touched since it was scanned."""
        file = self.root / checked(item.key)
        aside = atomic.temporary_beside(file)
        try:
            if file.stat().st_mtime != item.last_used:
                return False
            # Once it is aside, a touch has either happened and shows, or will fail and be followed by a new write.
            os.rename(file, aside)
            if aside.stat().st_mtime != item.last_used:
                os.rename(aside, file)
                return False
            aside.unlink()
        except FileNotFoundError:
            pass
        with contextlib.suppress(OSError):
            file.parent.rmdir()
        return True

    def delete(self, key: str) -> None:
        (self.root / checked(key)).unlink(missing_ok=True)

    def list(self, group: str) -> list[str]:
        checked(f"{group}/x")
        keys = (f"{group}/{name}" for name in _names(self.root / group))
        return [key for key in keys if is_key(key)]

    def scan(self, kind: str = "") -> Iterator[Item]:
        for each in [kind] if kind else _names(self.root):
            for group in _names(self.root / each) if each != LEASES else ():
                for key in self.list(f"{each}/{group}") if is_key(f"{each}/{group}/x") else ():
                    with contextlib.suppress(FileNotFoundError):
                        yield self.item(key)

    def leftovers(self) -> Iterator[Path]:
        """Yields the temporary files: writes in progress, or those of a process that was killed."""
        return self.root.glob(f"*/*/{atomic.TEMPORARY}*")
