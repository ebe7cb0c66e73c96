"""Makes bundles from the store that the settings name."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from preheat import process, settings
from preheat.bundle import packer, recorders, registry, unpacker
from preheat.bundle.artifacts import usable_cache
from preheat.bundle.container import Reader
from preheat.bundle.errors import BundleError
from preheat.bundle.packer import Packing
from preheat.bundle.recorders import Recorder
from preheat.bundle.schema import PROFILES, Keys, keys_of
from preheat.bundle.selection import Selection
from preheat.bundle.unpacker import Checked
from preheat.host import jobs as this_job
from preheat.host import stores
from preheat.notices import warn_once
from preheat.store.base import store_kind
from preheat.store.signing import Signer, Verifier

File = str | os.PathLike[str]


def verifier() -> Verifier | None:
    return Verifier.of(settings.current().trusted_keys)


def configured_signer() -> Signer | None:
    file = settings.current().signing_key
    return Signer.load(file) if file else None


def _names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _drop_untrusted(selection: Selection, own: Collection[str] = ()) -> None:
    """Leaves out the records that this machine would not load, so that it does not pass them on as signed."""
    if (trusted := verifier()) is not None:
        for key in [key for key in selection.records if key not in own and not trusted.trusts(selection.store, key)]:
            del selection.records[key]
            selection.left_out[key] = "it is not signed by a trusted key"


@contextlib.contextmanager
def _recorded(recorder: Recorder | None) -> Iterator[Selection]:
    selection, job = Selection(usable_cache().store), this_job.name()
    process.flush()
    with (recorder or recorders.recorder())._saving() as keys:
        selection.add(keys)
        # A profile's record that is gone was merged into another, so it is not reported as lost.
        for key in keys.difference(selection.records):
            if store_kind(key) != PROFILES:
                selection.left_out.setdefault(key, "it is no longer in the store")
        if keys:
            selection.add_profiles(job)
        selection.narrow((), ())
        _drop_untrusted(selection, own=keys)
        selection.add_uses([job])
        yield selection


def _packed(selection: Selection, earlier: Checked | None) -> Packing:
    packed = Packing(earlier)
    packed.add(selection)
    if lost := [f"{why} ({store_kind(key)})" for key, why in packed.left_out.items() if key not in packed.records]:
        warn_once("bundle", f"the bundle leaves out {len(lost)} of the store's records; the first because {lost[0]}")
    return packed


def _earlier(stream: io.BufferedReader, signer: Signer | None) -> Checked:
    reader, trusted = Reader(stream), (verifier() or Verifier(())).public_keys
    if signer is None and reader.seal is not None:
        raise BundleError("it is signed, and there is no signing_key to sign it again")
    # Signing vouches for all that the file holds, and anyone may have put it there.
    if signer is not None and unpacker.signer_of(reader) not in (signer.public_key, *trusted):
        raise BundleError("it is not signed by signing_key or a trusted key, so what it holds cannot be signed")
    return unpacker.check(reader, blobs=False)


def _write(file: File, selection: Selection, replace: bool) -> Keys:
    path, signer = Path(os.path.realpath(file)), configured_signer()
    if path.exists() and not path.is_file():
        raise BundleError(f"cannot write {os.fspath(file)}: it is not a regular file")
    try:
        with packer.replacing(path) as stream, contextlib.ExitStack() as stack:
            earlier = None
            if not replace and path.exists() and path.stat().st_size:
                try:
                    earlier = _earlier(stack.enter_context(path.open("rb")), signer)
                except BundleError as error:
                    raise BundleError(f"{error}; `replace` (--replace) writes over it") from None
            packed = _packed(selection, earlier)
            packed.write(stream, signer)
    except (OSError, BundleError) as error:
        raise BundleError(f"cannot write {os.fspath(file)}: {getattr(error, 'strerror', None) or error}") from None
    return keys_of(packed.records)


def save(file: File, *, recorder: Recorder | None = None, replace: bool = False) -> Keys:
    """Writes what this process has compiled, used, recorded or loaded. Returns the file's keys by kind.

    An existing bundle keeps what it holds, unless ``replace`` is set.
    """
    with _recorded(recorder) as selection:
        return _write(file, selection, replace)


def to_bytes(*, recorder: Recorder | None = None) -> tuple[bytes, Keys]:
    """Returns the bundle that ``save()`` would write, as bytes, and its keys by kind."""
    with _recorded(recorder) as selection:
        stream, packed = io.BytesIO(), _packed(selection, None)
        packed.write(stream, configured_signer())
        return stream.getvalue(), keys_of(packed.records)


def _select_jobs(selection: Selection, jobs: list[str]) -> None:
    known = selection.known_jobs()
    for job in jobs:
        if job not in known:
            others = f"its jobs are {', '.join(known)}" if known else "it knows of none"
            raise BundleError(f"the store has nothing of the job {job!r}; {others}")
        selection.add_profiles(job)
    selection.add(use.used for job in jobs for use in selection.uses(job).values())


def export(
    file: File,
    *,
    jobs: str | Iterable[str] = (),
    targets: str | Iterable[str] = (),
    kinds: str | Iterable[str] = (),
    replace: bool = False,
) -> Keys:
    """Writes the local store to a bundle, or the part of it that the given jobs, targets and kinds select.

    Otherwise it works as ``save()`` does.
    """
    jobs, targets, kinds = _names(jobs), _names(targets), _names(kinds)
    selection = Selection(usable_cache().local)
    process.flush()
    if jobs:
        _select_jobs(selection, jobs)
    else:
        selection.add_everything()
    registry.require_known(kinds, also=keys_of(selection.records))
    built = sorted({outline.target.label for outline in selection.records.values() if outline.target})
    if absent := [target for target in targets if target not in built]:
        raise BundleError(f"nothing to export was built for {absent[0]!r}; there is {', '.join(built) or 'no code'}")
    selection.narrow(targets, kinds)
    _drop_untrusted(selection)
    if not selection.records:
        why = next(iter(selection.left_out.values()), "")
        raise BundleError(f"the store at {stores.folder()} has nothing to export" + (why and f": of one record, {why}"))
    selection.add_uses(jobs or selection.known_jobs())
    return _write(file, selection, replace)
