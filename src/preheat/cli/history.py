"""``preheat stats`` and ``preheat why``."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from preheat import counters, wording
from preheat.cli import common

if TYPE_CHECKING:
    from preheat.store.journal import Event


def _chosen(events: Sequence[Event], args: argparse.Namespace) -> list[Event]:
    """Returns the events that --job and --rank select. A job that the environment names does not hide the others."""
    return [event for event in events if args.job in (None, event.job) and args.rank in (None, event.rank)]


def _counted(events: Sequence[Event]) -> counters.Stats:
    totals = counters.Counters()
    for event in events:
        totals.add(event.outcome, event.reason, event.saved, event.kernels_built, event.confirmed)
    return totals.snapshot()


def _plain(counted: counters.Stats) -> dict[str, Any]:
    """Returns the counters as a dict, without those of the remote store, which the journal does not hold."""
    return {name: it for name, it in dataclasses.asdict(counted).items() if not name.startswith("remote_")}


def _heading(event: Event) -> str:
    return common.age_text(event.time) + ("" if event.rank is None else f", rank {event.rank}")


def stats(args: argparse.Namespace) -> None:
    """Count hits, misses by reason, and the time saved"""
    from preheat.host import stores
    from preheat.store import journal

    store = stores.local()
    if args.reset:
        journal.clear(store.root)
    events = _chosen(journal.read(store.root), args)
    total = _counted(events)
    ranks = sorted({event.rank for event in events if event.rank is not None})
    by_rank = {rank: _counted([event for event in events if event.rank == rank]) for rank in ranks}
    size = sum(item.size for item in store.scan())
    since = events[0].time if events else None
    common.note_absent_store()
    if args.json:
        each_rank = {rank: _plain(counted) for rank, counted in by_rank.items()}
        common.print_json(_plain(total) | {"store_bytes": size, "since": since, "ranks": each_rank})
        return
    print(f"Store {store.folder}, {common.size_text(size)}")
    if since is None:
        print("Nothing has been served from it yet. Start with: preheat run SCRIPT")
        return
    print(f"Frames served since {time.strftime('%Y-%m-%d %H:%M', time.localtime(since))}\n")
    rows = [
        ("direct hits", total.direct_hits),
        ("graph hits", total.graph_hits),
        *([("  confirmed", total.confirmed)] if total.confirmed else []),
        ("compiles", total.compiles),
        ("eager fallbacks", total.eager_fallbacks),
        ("misses", sum(total.misses.values())),
        *((f"  {reason}", count) for reason, count in sorted(total.misses.items(), key=lambda item: -item[1])),
        ("time saved", common.duration_text(total.seconds_saved)),
    ]
    common.print_table(("", ""), rows, right=[1])
    if by_rank:
        print()
        common.print_table(
            ("rank", "direct hits", "graph hits", "compiles", "eager fallbacks", "misses"),
            [
                (rank, it.direct_hits, it.graph_hits, it.compiles, it.eager_fallbacks, sum(it.misses.values()))
                for rank, it in by_rank.items()
            ],
            right=range(6),
        )


def why(args: argparse.Namespace) -> None:
    """Say how each recent miss differs from the nearest stored entry"""
    import msgspec

    from preheat.host import stores
    from preheat.store import journal

    events = _chosen(journal.read(stores.local().root), args)
    misses = [event for event in events if event.reason or event.confirmed]
    shown = misses[-args.last :]
    common.note_absent_store()
    if args.json:
        common.print_json([msgspec.structs.asdict(event) for event in shown])
        return
    if len(shown) < len(misses):
        what = "misses and confirmations" if any(event.confirmed for event in misses) else "misses"
        print(f"The last {len(shown)} of {len(misses)} {what}; -n shows more.\n")
    print(
        "\n\n".join(f"{_heading(it)}: {wording.printable(journal.describe(it))}" for it in shown)
        or "No misses are recorded."
    )


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="only this job")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank")
    common.add_json_flag(parser)


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "why", why)
    parser.add_argument("-n", "--last", type=common.positive, default=10, metavar="N", help="how many (default: 10)")
    _add_flags(parser)
    parser = common.add_command(commands, "stats", stats)
    parser.add_argument("--reset", action="store_true", help="start counting again; entries are kept")
    _add_flags(parser)
