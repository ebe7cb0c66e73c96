"""``preheat stats`` and ``preheat why``, from this machine's journal or from a fleet's."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from preheat import counters, settings, wording
from preheat.cli import common, remote
from preheat.errors import SettingsError

if TYPE_CHECKING:
    from preheat.store.fleet import Activity
    from preheat.store.journal import Event

T = TypeVar("T", "Event", "Activity")
_FLEET_SECONDS = 86400.0
_FLAGS = (*common.STORE_SETTINGS, "journal", "remote", "timeout")
_HEADINGS = ("direct hits", "graph hits", "compiles", "eager fallbacks", "misses")


def _chosen(found: Iterable[T], args: argparse.Namespace) -> list[T]:
    """Returns what the flags select. A job that the environment names does not hide the others."""
    start = time.time() - args.since if args.since else 0
    return [it for it in found if args.job in (None, it.job) and args.rank in (None, it.rank) and it.time >= start]


def _is_about_fleet(args: argparse.Namespace) -> bool:
    return bool(args.fleet or args.journal or args.remote)


def _local_events(args: argparse.Namespace) -> list[Event]:
    from preheat.host import stores
    from preheat.store import journal

    root = stores.local().root
    events = _chosen(sorted([*journal.read(root), *journal.read_aside(root)], key=lambda it: it.time), args)
    if not events:
        common.note_absent_store()
    return events


def _fleet(args: argparse.Namespace) -> tuple[list[Activity], str]:
    """Returns the record of each process, and a sentence that says where they are from."""
    from preheat.store import fleet

    wanted, seconds = settings.current(), args.since or _FLEET_SECONDS
    if (place := wanted.remote if args.remote and not args.journal else wanted.journal or wanted.remote) is None:
        raise SettingsError("--fleet needs the store that the machines send to: give --journal, or set PREHEAT_JOURNAL")
    with settings.overridden(remote=place, remote_readonly=True, trust_dir=True):
        store, name = remote.open_remote()
        remote.require_existing(name, "read")
    found = _chosen(fleet.read(store, seconds), args)
    where = f"reported to {name} in the last {common.duration_text(seconds)}"
    if not found:
        return [], f"No process has {where}. Set PREHEAT_JOURNAL to that store where the programs run."
    machines = wording.counted(len({it.host for it in found}), "machine")
    return found, f"{wording.counted(len(found), 'process', 'processes')} on {machines} {where}."


def _counted(events: Sequence[Event]) -> counters.Stats:
    totals = counters.Counters()
    for event in events:
        totals.add(event.outcome, event.reason, event.saved, event.kernels_built, event.confirmed)
    return totals.snapshot()


def _summed(activities: Iterable[Activity]) -> counters.Stats:
    from preheat.host.reporter import as_stats

    totals: dict[str, float] = collections.defaultdict(float)
    for activity in activities:
        for name, count in activity.counts.items():
            totals[name] += count
    return as_stats(totals)


def _plain(counted: counters.Stats) -> dict[str, Any]:
    """Returns the counters as a dict, without those of calls and of the remote store, which the journal lacks."""
    fields = dataclasses.asdict(counted).items()
    return {name: it for name, it in fields if not name.startswith("remote_") and not name.endswith("_calls")}


def _columns(it: counters.Stats) -> tuple[int, ...]:
    return it.direct_hits, it.graph_hits, it.compiles, it.eager_fallbacks, sum(it.misses.values())


def _breakdown(title: str, table: dict[str, int]) -> list[tuple[str, object]]:
    rows = sorted(table.items(), key=lambda item: -item[1])
    return [(title, sum(table.values())), *((f"  {name}", count) for name, count in rows)]


def _totals(total: counters.Stats) -> list[tuple[str, object]]:
    return [
        ("direct hits", total.direct_hits),
        ("graph hits", total.graph_hits),
        *([("  confirmed", total.confirmed)] if total.confirmed else []),
        ("compiles", total.compiles),
        ("eager fallbacks", total.eager_fallbacks),
        *_breakdown("misses", total.misses),
        ("time saved", common.duration_text(total.seconds_saved)),
    ]


def _fleet_stats(args: argparse.Namespace) -> None:
    if args.reset:
        raise SettingsError("--reset is for this machine's journal; --since limits what is counted of a fleet's")
    found, source = _fleet(args)
    total, hosts = _summed(found), collections.defaultdict(list)
    for activity in found:
        hosts[activity.host].append(activity)
    by_host = {host: _summed(hosts[host]) for host in sorted(hosts)}
    if args.json:
        each_host = {host: dataclasses.asdict(counted) for host, counted in by_host.items()}
        common.print_json(dataclasses.asdict(total) | {"processes": len(found), "hosts": each_host})
        return
    print(source)
    if not found:
        return
    calls = [("compiled calls", total.compiled_calls), ("eager calls", total.eager_calls)]
    failures = _breakdown("remote failures", total.remote_failures) if total.remote_failures else []
    print()
    common.print_table(("", ""), [*calls, *_totals(total), *failures], right=[1])
    print()
    common.print_table(
        ("machine", "compiled calls", "eager calls", "misses", "last report"),
        [
            (host, it.compiled_calls, it.eager_calls, sum(it.misses.values()), common.age_text(hosts[host][-1].time))
            for host, it in by_host.items()
        ],
        right=range(1, 4),
    )


def stats(args: argparse.Namespace) -> None:
    """Count hits, misses by reason, and the time saved"""
    from preheat.host import stores
    from preheat.store import journal

    if _is_about_fleet(args):
        _fleet_stats(args)
        return
    store = stores.local()
    if args.reset:
        journal.clear(store.root)
    events = _local_events(args)
    total = _counted(events)
    ranks = sorted({event.rank for event in events if event.rank is not None})
    by_rank = {rank: _counted([event for event in events if event.rank == rank]) for rank in ranks}
    size = sum(item.size for item in store.scan())
    since = events[0].time if events else None
    if args.json:
        each_rank = {rank: _plain(counted) for rank, counted in by_rank.items()}
        common.print_json(_plain(total) | {"store_bytes": size, "since": since, "ranks": each_rank})
        return
    if store.root.is_dir():
        print(f"Store {store.folder}, {common.size_text(size)}")
    if since is None:
        print("Nothing has been served from it yet. Start with: preheat run COMMAND")
        return
    print(f"Frames served since {time.strftime('%Y-%m-%d %H:%M', time.localtime(since))}\n")
    common.print_table(("", ""), _totals(total), right=[1])
    if by_rank:
        print()
        rows = [(rank, *_columns(it)) for rank, it in by_rank.items()]
        common.print_table(("rank", *_HEADINGS), rows, right=range(6))


def _heading(event: Event) -> str:
    return common.age_text(event.time) + ("" if event.rank is None else f", rank {event.rank}")


def _print_misses(texts: Sequence[str], last: int, what: str) -> None:
    if len(texts) > last:
        print(f"The last {last} of {len(texts)} {what}; -n shows more.\n")
    print(wording.printable("\n\n".join(texts[-last:])) or "No misses are recorded.")


def _fleet_why(args: argparse.Namespace) -> None:
    """Prints each distinct miss once, with the machines that had it."""
    import msgspec

    from preheat.store import journal

    found, source = _fleet(args)
    misses = sorted(((event, it.host) for it in found for event in it.events), key=lambda pair: pair[0].time)
    if args.json:
        common.print_json([msgspec.structs.asdict(event) | {"host": host} for event, host in misses[-args.last :]])
        return
    alike: dict[str, list[tuple[Event, str]]] = {}
    for event, host in misses:
        # Taken out and put back, so that the one that was met last comes last.
        text = journal.describe(msgspec.structs.replace(event, seconds=0.0))
        alike[text] = [*alike.pop(text, ()), (event, host)]
    texts = []
    for text, each in alike.items():
        (event, host), others = each[-1], len({host for _, host in each}) - 1
        more = f" and {wording.counted(others, 'other machine')}" if others else ""
        texts.append(f"{common.age_text(event.time)}, on {host}{more}: {text}")
    print(source)
    if found:
        print()
        _print_misses(texts, args.last, "distinct misses")


def why(args: argparse.Namespace) -> None:
    """Say how each recent miss differs from the nearest stored entry"""
    import msgspec

    from preheat.store import journal

    if _is_about_fleet(args):
        _fleet_why(args)
        return
    misses = [event for event in _local_events(args) if event.reason or event.confirmed]
    if args.json:
        common.print_json([msgspec.structs.asdict(event) for event in misses[-args.last :]])
        return
    what = "misses and confirmations" if any(event.confirmed for event in misses) else "misses"
    _print_misses([f"{_heading(it)}: {journal.describe(it)}" for it in misses], args.last, what)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="only this job")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank")
    about = "only this far back, such as 15m (default for a fleet: 1d)"
    parser.add_argument("--since", type=common.time_span, metavar="TIME", help=about)
    about = "read what machines have sent to the store `journal`, or else `remote`; either flag implies this"
    parser.add_argument("--fleet", action="store_true", help=about)
    common.add_json_flag(parser)


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "why", why, _FLAGS)
    parser.add_argument("-n", "--last", type=common.positive, default=10, metavar="N", help="how many (default: 10)")
    _add_flags(parser)
    parser = common.add_command(commands, "stats", stats, _FLAGS)
    parser.add_argument("--reset", action="store_true", help="start counting again; entries are kept")
    _add_flags(parser)
