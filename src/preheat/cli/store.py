"""``preheat ls``, ``rm`` and ``verify``."""

from __future__ import annotations

import argparse
from typing import Any

from preheat import settings, wording
from preheat.cli import common, remote
from preheat.errors import SettingsError, StoreError

_SHOWN_ID = 8


def ls(args: argparse.Namespace) -> None:
    """List the stored entries"""
    import msgspec

    from preheat.entry import records
    from preheat.entry.records import Entry, Quarantine
    from preheat.host import stores
    from preheat.store.cache import Cache
    from preheat.store.objects import blob_key, digest_in
    from preheat.store.signing import Verifier, signature_keys

    cache = Cache(stores.local(), readonly=True)
    sizes = {item.key: item.size for item in cache.store.scan()}
    trusted_keys = settings.current().trusted_keys
    verifier = Verifier.of(trusted_keys)
    quarantined = {key.split("/")[1] for key, _ in cache.every(Quarantine)}
    entries = dict(cache.every(Entry))
    unconfirmed = records.unconfirmed(entries)
    listed = [
        {
            "id": digest_in(key)[:12],
            "name": entry.name,
            "state": "quarantined"
            if entry.program in quarantined
            else "untrusted"
            if verifier and not verifier.trusts(cache.store, key)
            else "later release"
            if records.unknown_rules(entry)
            else "unconfirmed"
            if key in unconfirmed
            else "replaced"
            if entry.program and entry.recorder < records.RECORDER
            else "graph"
            if entry.program
            else f"{entry.action} (no graph)",
            "recorder": entry.recorder,
            "requires": entry.requires,
            "signatures": len(signature_keys(cache.store, key)),
            "inputs": entry.inputs,
            "target": msgspec.structs.asdict(entry.target),
            "bytes": sum(sizes.get(name, 0) for name in (key, *map(blob_key, entry.blobs))),
            "compile_seconds": entry.seconds,
            "created": entry.created,
        }
        for key, entry in sorted(entries.items(), key=lambda pair: (pair[1].name, pair[1].created))
        if entry.program or args.all
    ]
    if args.json:
        common.note_absent_store()
        common.print_json(listed)
    elif absent := common.absent_store_text():
        print(f"There are no entries: {absent}.")
    elif not entries:
        print(f"The store at {stores.folder()} has no entries.")
    else:
        if listed:
            headings = ("id", "frame", "inputs", "built for", "size", "compile", "stored")
            common.print_table(headings, map(_row, listed), right=[4, 5])
        # The same total as `export` and `inspect` give.
        if hidden := len(entries) - len(listed):
            total = wording.counted(len(entries), "entry", "entries")
            print("\n" * bool(listed) + f"{total} in all; --all adds the {hidden} with no graph.")
        if count := sum(entry["state"] == "unconfirmed" for entry in listed):
            print(f"\n{common.unconfirmed_text(count)}.")


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    target, name = entry["target"], wording.short_name(entry["name"], unless_within=wording.WIDEST_NAME)
    return (
        entry["id"][:_SHOWN_ID],
        name + ("" if entry["state"] == "graph" else f" [{entry['state']}]"),
        "\n".join(entry["inputs"]),
        f"torch {target['torch'].partition(' ')[0]}, {target['gpu'] or target['label']}",
        common.size_text(entry["bytes"]),
        common.duration_text(entry["compile_seconds"]),
        common.age_text(entry["created"]) if entry["created"] else "",
    )


def rm(args: argparse.Namespace) -> None:
    """Remove entries, so that they are compiled anew

    Each is given by its id or its frame's name, as `preheat ls` shows them, or by a pattern such as 'app.*'.
    """
    from preheat.entry.records import Entry
    from preheat.host import stores
    from preheat.store import Store, removal
    from preheat.store.cache import Cache
    from preheat.store.objects import digest_in

    wanted, local, is_shared = settings.current(), stores.local(), bool(args.shared or args.remote)
    places: list[Store] = [local]
    if is_shared:
        if not args.dry_run and (wanted.readonly or wanted.remote_readonly):
            raise SettingsError(f"cannot remove: {'readonly' if wanted.readonly else 'remote_readonly'} is set")
        shared, name = remote.open_remote()
        remote.require_existing(name, "remove from")
        # The remote first, or a running program could fetch an entry back.
        places.insert(0, shared)
    elif absent := common.absent_store_text():
        raise StoreError(absent)
    if not args.dry_run and local.root.is_dir():
        remote.require_writable(local.root)
    held = [dict(Cache(store).every(Entry)) for store in places]
    chosen = removal.chosen({key: entry for entries in held for key, entry in entries.items()}, args.entries)
    for store, entries in zip(places, held, strict=True) if not args.dry_run else ():
        removal.remove(store, entries, chosen)
    rows = [{"id": digest_in(key)[:12], "name": entry.name, "inputs": entry.inputs} for key, entry in chosen.items()]
    if args.json:
        common.print_json(rows)
        return
    common.print_table(("", "", ""), [(it["id"][:_SHOWN_ID], it["name"], "\n".join(it["inputs"])) for it in rows])
    print(f"{'Would remove' if args.dry_run else 'Removed'} {wording.counted(len(rows), 'entry', 'entries')}.")
    if wanted.remote and not is_shared:
        print("What the remote store has will be fetched again; --shared removes it there too.")


def verify(args: argparse.Namespace) -> int:
    """Find damage in the store, and remove it

    With --readonly, nothing is removed, and the exit code is 1 if there is damage.
    """
    from preheat.host import stores
    from preheat.store import directory
    from preheat.store.eviction import sweep
    from preheat.store.verify import verify as find_damage

    store = stores.local()
    common.note_absent_store()
    findings = find_damage(store)
    keep = settings.current().readonly or not directory.is_writable(store.root)
    for key, damage in findings.damaged.items():
        print(f"{'damaged' if keep else 'removed'}: {key[:60]}: {damage}")
        if not keep:
            store.delete(key)
    if not keep:
        sweep(store)
    newer = f", {findings.newer} from a later release left alone" if findings.newer else ""
    print(f"{wording.counted(findings.checked, 'object')} checked, {len(findings.damaged)} damaged{newer}")
    return int(keep and bool(findings.damaged))


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "ls", ls, (*common.STORE_SETTINGS, "trusted_keys"))
    parser.add_argument("-a", "--all", action="store_true", help="include frames that hold no graph")
    common.add_json_flag(parser)
    parser = common.add_command(commands, "rm", rm, (*common.STORE_SETTINGS, "remote", "timeout"))
    parser.add_argument("entries", nargs="+", metavar="ENTRY", help="an id, a frame's name or a pattern")
    parser.add_argument("--shared", action="store_true", help="remove from the remote store too; --remote implies it")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be removed")
    common.add_json_flag(parser)
    common.add_command(commands, "verify", verify, (*common.STORE_SETTINGS, "readonly"))
