"""``preheat doctor``."""

from __future__ import annotations

import argparse
import os
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import preheat
from preheat import settings, wording
from preheat.cli import common
from preheat.errors import SigningError, StoreError
from preheat.host import toolchain


class Finding(NamedTuple):
    state: str  # ok, note or problem
    subject: str
    text: str


# What follows if the remote store refuses a kind of request.
_COSTS = {
    "read": ("problem", "it cannot be read"),
    "write": ("problem", "nothing can be uploaded; set remote_readonly if that is intended"),
    "delete": ("note", "nothing can be deleted, so outdated profiles and damaged records stay"),
    "lease": ("note", "no lease can be taken, so machines may compile the same thing"),
}


def _torch() -> Finding:
    try:
        from preheat.compat import version
    except ImportError as error:
        return Finding("problem", "torch", f"cannot be imported: {error}")
    if version.is_tested():
        return Finding("ok", "torch", version.torch_build())
    return Finding("problem", "torch", f"{version.why_untested()}, so nothing is cached")


def _compiler() -> Finding:
    name = toolchain.compiler_name()
    if (path := toolchain.compiler_path()) is None:
        return Finding("note", "compiler", f"{name} is not here: stored entries run, and anything else runs eagerly")
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return Finding("problem", "compiler", f"{path} cannot build kernels without Python.h; install python3-dev")
    return Finding("ok", "compiler", path)


def _gpus() -> Iterator[Finding]:
    from preheat.replay.devices import cuda, machine

    if not (found := machine.accelerators()):
        return
    if unknown := machine.unknown_among(["cuda"]):
        yield Finding("note", "GPU", f"{found}; code for {unknown[0]} is not stored")
    elif triton := cuda.triton_version():
        yield Finding("ok", "GPU", f"{found}, Triton {triton}")
    else:
        yield Finding("note", "GPU", f"{found}; Triton is not installed, so only stored entries run compiled")


def _store(has_torch: bool) -> Iterator[Finding]:
    from preheat.entry.records import Entry, unconfirmed, unknown_rules
    from preheat.host import stores
    from preheat.store import directory
    from preheat.store.cache import Cache

    folder = stores.folder()
    try:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is not a folder")
        stored = dict(Cache(stores.local()).every(Entry))
    except (OSError, StoreError) as error:
        yield Finding("problem", "store", str(error))
        return
    wanted = settings.current()
    if not wanted.trust_dir and directory.is_on_pod_volume(folder):
        advice = "set trust_dir (PREHEAT_TRUST_DIR=1), or fsGroupChangePolicy: OnRootMismatch"
        yield Finding(
            "note", "store", f"fsGroup will make it group-writable, and so refused, at the next mount; {advice}"
        )
    is_writable = directory.is_writable(folder) and not wanted.readonly
    if absent := common.absent_store_text():
        if not is_writable:
            yield Finding("note" if wanted.remote else "problem", "store", f"{absent}, and none can be made there")
        elif wanted.on_miss in ("eager", "error") and not wanted.remote:
            yield Finding("problem", "store", f"{absent}, and on_miss = {wanted.on_miss} compiles nothing")
        else:
            yield Finding("note", "store", f"{absent}; the first run makes it")
        return
    if is_writable:
        yield Finding("ok", "store", str(folder))
    else:
        yield Finding("note", "store", f"{folder} is read-only: nothing new is kept")
    if has_torch:
        from preheat.replay.devices.machine import shortfalls

        entries = [entry for entry in stored.values() if entry.program]
        problems = (unknown_rules(entry) or next(iter(shortfalls(entry.target)), "") for entry in entries)
        unusable = list(filter(None, problems))
        text = f"{len(entries) - len(unusable)} of {len(entries)} can run here" if entries else "none yet"
        yield Finding("note" if unusable else "ok", "entries", "; ".join([text, *dict.fromkeys(unusable)]))
    if waiting := unconfirmed(stored):
        yield Finding("note", "upgrade", common.unconfirmed_text(len(waiting)))


def _remote() -> Iterator[Finding]:
    from preheat.cli.remote import open_remote
    from preheat.store import address
    from preheat.store.directory import is_writable
    from preheat.store.servers import permissions

    wanted = settings.current()
    try:
        store, name = open_remote(patient=False)
        store.list("entries/doctor")
    except StoreError as error:
        yield Finding("problem", "remote", str(error).removeprefix("the remote store "))
        return
    folder = address.folder_of(wanted.remote or "")
    readonly = wanted.readonly or wanted.remote_readonly or (folder is not None and not is_writable(Path(folder)))
    if folder is not None and not os.path.isdir(folder):
        yield Finding("problem" if readonly else "note", "remote", f"{name} does not exist")
        return
    refused = permissions.refusals(store, readonly)
    for request, refusal in refused.items():
        state, cost = _COSTS[request]
        yield Finding(state, "remote", f"{refusal.removeprefix('the remote store ')}; {cost}")
    if not refused:
        yield Finding("ok", "remote", f"{name} answers" + ("; nothing is written to it" if readonly else ""))


def _keys() -> Iterator[Finding]:
    from preheat.entry.records import Entry
    from preheat.host import stores
    from preheat.store import Signer, Verifier

    wanted, signer = settings.current(), None
    try:
        if wanted.signing_key:
            signer = Signer.load(wanted.signing_key)
            exposed = wanted.signing_key.stat().st_mode & 0o044
            text = signer.public_key + (f"; other users can read {wanted.signing_key}" if exposed else "")
            yield Finding("note" if exposed else "ok", "signing", text)
    except SigningError as error:
        yield Finding("problem", "signing", str(error))
    if not wanted.trusted_keys:
        return
    try:
        verifier, store = Verifier(wanted.trusted_keys), stores.local()
        unsigned = sum(not verifier.trusts(store, item.key) for item in store.scan(Entry.kind))
    except (SigningError, StoreError, OSError) as error:
        yield Finding("problem", "trust", str(error))
        return
    yield Finding("ok", "trust", f"only code signed by {' or '.join(verifier.public_keys)} is loaded")
    if unsigned:
        yield Finding("note", "trust", f"no trusted key has signed {wording.counted(unsigned, 'entry', 'entries')}")
    if signer is not None and signer.public_key not in verifier.public_keys:
        yield Finding("note", "trust", "the signing key is not a trusted one, so what is built here will not be loaded")


def _shown(name: str, value: object) -> str:
    from preheat.store import address, signing

    if name in ("signing_key", "trusted_keys"):
        return ",".join(map(signing.shown, value if isinstance(value, tuple) else [str(value)]))
    text = settings.as_text(value)
    return address.shown(text) if name in ("remote", "journal") else text


def doctor(args: argparse.Namespace) -> int:
    """Check the set-up: torch, the compiler, the GPUs, the stores, the keys and the settings"""
    torch = _torch()
    findings = [
        Finding("ok", "preheat", f"{preheat.__version__} on Python {platform.python_version()}"),
        torch,
        _compiler(),
    ]
    has_torch = "cannot be imported" not in torch.text
    findings += _gpus() if has_torch else ()
    findings += _store(has_torch)
    findings += _remote() if settings.current().remote else ()
    findings += _keys()
    chosen = {name: (value, source) for source, layer in settings.layers().items() for name, value in layer.items()}
    findings += [
        Finding("ok", "setting", f"{name} = {_shown(name, value)} ({source})")
        for name, (value, source) in chosen.items()
    ]
    findings += [Finding("note", "setting", problem) for problem in settings.stray_variables()]
    if args.json:
        common.print_json([finding._asdict() for finding in findings])
    else:
        common.print_table(("", "", ""), findings)
    return int(any(finding.state == "problem" for finding in findings))


def add_commands(commands: Any) -> None:
    remote = ("remote", "remote_readonly", "timeout")
    flags = (*common.STORE_SETTINGS, *remote, "readonly", "on_miss", "trusted_keys", "signing_key")
    common.add_json_flag(common.add_command(commands, "doctor", doctor, flags))
