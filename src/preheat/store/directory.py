"""A store in a folder: one file per key, under ``<folder>/v1/``."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from preheat.errors import StoreError
from preheat.store.base import Item, checked, is_key

LAYOUT = "v1"
TEMPORARY = ".tmp-"


def default_folder() -> Path:
    """The user's cache folder, or a temporary one for a user with no home to write to."""
    import platformdirs

    with contextlib.suppress(RuntimeError, KeyError, OSError):
        folder = Path(platformdirs.user_cache_dir("preheat"))
        homeless = "XDG_CACHE_HOME" not in os.environ and not os.path.isdir(os.path.expanduser("~"))
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if folder.is_absolute() and not homeless and (nearest == folder or os.access(nearest, os.W_OK)):
            return folder
    return Path(tempfile.gettempdir(), f"preheat-{os.getuid()}")


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and not group.gr_mem


def distrust(folder: Path) -> str | None:
    """How someone else could put code into this store, if they could."""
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


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


class DirectoryStore:
    def __init__(self, folder: Path, trusted: bool = False) -> None:
        self.folder = folder
        self.root = folder / LAYOUT
        self._trusted = trusted
        self._check_trust()

    def _check_trust(self) -> None:
        if not self._trusted and (risk := distrust(self.folder)):
            raise StoreError(
                f"{risk}, and a store holds code that preheat runs. "
                "Make it private, or set trust_dir (PREHEAT_TRUST_DIR=1) if you trust them"
            )

    def create(self) -> None:
        if not self.root.is_dir():
            # The top folder alone keeps others out, so that one chmod or a copy of its content shares a store.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_trust()
            self.root.mkdir(mode=0o755 if not self._trusted else 0o777, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        try:
            return (self.root / checked(key)).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, data: bytes) -> None:
        file = self.root / checked(key)
        self.create()
        for folder in (file.parent.parent, file.parent):
            folder.mkdir(mode=0o755 if not self._trusted else 0o777, exist_ok=True)
        # No fsync: whatever a crash tears fails its digest, and is written again.
        temporary = file.with_name(TEMPORARY + os.urandom(8).hex())
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as stream:
                stream.write(data)
            os.replace(temporary, file)
        finally:
            temporary.unlink(missing_ok=True)

    def delete(self, key: str) -> None:
        (self.root / checked(key)).unlink(missing_ok=True)

    def list(self, group: str) -> list[str]:
        checked(f"{group}/x")
        keys = (f"{group}/{name}" for name in _names(self.root / group))
        return [key for key in keys if is_key(key)]

    def scan(self, kind: str = "") -> Iterator[Item]:
        for each in [kind] if kind else _names(self.root):
            for group in _names(self.root / each):
                for key in self.list(f"{each}/{group}") if is_key(f"{each}/{group}/x") else ():
                    with contextlib.suppress(FileNotFoundError):
                        info = (self.root / key).stat()
                        yield Item(key, info.st_size, info.st_mtime)

    def leftovers(self) -> Iterator[Path]:
        """Temporary files: writes in progress, or those of a process that was killed."""
        return self.root.glob(f"*/*/{TEMPORARY}*")
