"""``preheat push``, ``pull``, ``gc`` and ``keygen``."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preheat import settings, wording
from preheat.cli import common
from preheat.errors import RemoteFault, SettingsError, SigningError, StoreError

if TYPE_CHECKING:
    from preheat.store.transfer import Bounded, Copied

# These commands wait longer than a program does, since they cannot go on without the remote store.
_PATIENT_SECONDS = 10.0
_REMOTE_SETTINGS = (*common.STORE_SETTINGS, "remote", "timeout")


def open_remote(patient: bool = True) -> tuple[Bounded, str]:
    """Returns the remote store, and its name without credentials."""
    from preheat.store import address
    from preheat.store.remote import as_fault
    from preheat.store.transfer import Bounded

    wanted = settings.current()
    if wanted.remote is None:
        raise SettingsError("there is no remote store: give --remote, or set PREHEAT_REMOTE")
    is_set = any("timeout" in layer for layer in settings.layers().values())
    timeout = _PATIENT_SECONDS if patient and not is_set else wanted.timeout
    name = address.shown(wanted.remote)
    try:
        store = address.open_for(wanted, wanted.remote, timeout)
    except (StoreError, OSError) as error:
        fault = as_fault(error, timeout)
        raise RemoteFault(fault.cause, f"the remote store {name} {fault}") from None
    return Bounded(store, f"the remote store {name}", timeout), name


def require_existing(name: str, purpose: str) -> None:
    """Raises if the remote store is a folder that is not there, which would read as an empty store."""
    from preheat.store import address

    if (folder := address.folder_of(settings.current().remote or "")) is not None and not os.path.isdir(folder):
        raise StoreError(f"there is no store at {name} to {purpose}")


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that shows progress: a bar on a terminal, and in a log a line for each tenth of a long job."""
    if not sys.stderr.isatty():

        def line(done: int, total: int) -> None:
            if total >= 100 and done * 10 // total > (done - 1) * 10 // total:
                print(f"{title}: {done} of {total} records", file=sys.stderr, flush=True)

        yield line
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _conclude(args: argparse.Namespace, result: Copied, verb: str, place: str) -> int:
    left = {
        "were there already": result.present,
        "left behind as damaged": result.damaged,
        "left behind as not signed by a trusted key": result.untrusted,
        "left behind as from a later release": result.newer,
    }
    if args.json:
        common.print_json(dataclasses.asdict(result))
    else:
        done = f"{verb} {wording.counted(result.copied, 'record')} ({common.size_text(result.copied_bytes)}) {place}"
        print("; ".join([done, *(f"{count} {why}" for why, count in left.items() if count)]))
    return int(bool(result.damaged or result.untrusted))


def require_writable(path: Path) -> None:
    from preheat.store.directory import is_writable

    if settings.current().readonly or not is_writable(path):
        raise StoreError(f"the store at {path.parent} is read-only")


def push(args: argparse.Namespace) -> int:
    """Copy the local store to the remote one

    With --signing-key, all that is in the local store is signed, whoever built it.
    """
    from preheat.host import stores
    from preheat.store import Signer, copy

    wanted = settings.current()
    if wanted.readonly or wanted.remote_readonly:
        raise SettingsError(f"cannot push: {'readonly' if wanted.readonly else 'remote_readonly'} is set")
    signer = Signer.load(wanted.signing_key) if wanted.signing_key else None
    remote, name = open_remote()
    if not stores.local().root.is_dir():
        raise StoreError(f"there is no store at {stores.folder()} to push")
    with _progress("Pushing") as progress:
        result = copy(stores.local(), remote, signer=signer, progress=progress)
    return _conclude(args, result, "Pushed", f"to {name}")


def pull(args: argparse.Namespace) -> int:
    """Copy the remote store to the local one"""
    from preheat.host import stores
    from preheat.store import Verifier, copy

    wanted, local = settings.current(), stores.local()
    verifier = Verifier.of(wanted.trusted_keys)
    remote, name = open_remote()
    require_existing(name, "pull")
    require_writable(local.root)
    with _progress("Pulling") as progress:
        result = copy(remote, local, verifier=verifier, progress=progress)
    if (size := local.estimated_size() or 0) > wanted.max_size:
        print(f"preheat: at {common.size_text(size)} the store is past max_size, and will evict", file=sys.stderr)
    return _conclude(args, result, "Pulled", f"from {name}")


def gc(args: argparse.Namespace) -> None:
    """Evict from the store, least recently used first"""
    from preheat.host import stores
    from preheat.store import gc as collect

    store = stores.local()
    if store.folder.is_file():
        raise StoreError(f"{store.folder} is not a folder")
    common.note_absent_store()
    if not args.dry_run:
        require_writable(store.root)
    result = collect(store, settings.current().max_size, args.max_age, args.dry_run)
    if args.json:
        common.print_json(dataclasses.asdict(result))
        return
    orphans = f" and {wording.counted(result.orphans, 'orphan')}" if result.orphans else ""
    print(
        f"{'Would remove' if args.dry_run else 'Removed'} {wording.counted(result.records, 'record')}{orphans} "
        f"({common.size_text(result.freed_bytes)}), leaving {common.size_text(result.remaining_bytes)} "
        f"in {store.folder}"
    )


def keygen(args: argparse.Namespace) -> None:
    """Make a key pair for signing: FILE is private, and FILE.pub public"""
    from preheat.store import Signer

    private, public = Path(args.file), Path(f"{args.file}.pub")
    if taken := next(filter(os.path.lexists, (private, public)), None):
        raise SigningError(f"{taken} exists, and a key is never replaced; name another file")
    signer = Signer.generate()
    signer.save(private)
    public.write_text(f"{signer.public_key}\n")
    print(f"Private key in {private}. Keep it secret, and use it where you build:")
    print(f"  PREHEAT_SIGNING_KEY={private}")
    print(f"Public key in {public}. Use it where you serve:")
    print(f"  PREHEAT_TRUSTED_KEYS={signer.public_key}")


def add_commands(commands: Any) -> None:
    common.add_json_flag(common.add_command(commands, "push", push, (*_REMOTE_SETTINGS, "signing_key")))
    common.add_json_flag(common.add_command(commands, "pull", pull, (*_REMOTE_SETTINGS, "trusted_keys")))
    parser = common.add_command(commands, "gc", gc, (*common.STORE_SETTINGS, "max_size"))
    about = "also evict what was not used for this long: 30d"
    parser.add_argument("--max-age", type=common.time_span, metavar="TIME", help=about)
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be removed")
    common.add_json_flag(parser)
    parser = common.add_command(commands, "keygen", keygen, ())
    parser.add_argument("file", nargs="?", default="preheat.key", metavar="FILE", help="(default: preheat.key)")
