"""``preheat stats`` and ``preheat why``."""

from __future__ import annotations

import argparse
import dataclasses
import time
from typing import Any

from preheat import counters
from preheat.cli import common


def stats(args: argparse.Namespace) -> None:
    """Count hits, misses by reason, and the time saved"""
    from preheat.runtime import stores
    from preheat.store import journal

    store = stores.local()
    if args.reset:
        journal.clear(store.root)
    events = journal.read(store.root)
    tally = counters.Tally()
    for event in events:
        tally.add(event.outcome, event.reason, event.saved, event.kernels_built)
    total = tally.snapshot()
    size = sum(item.size for item in store.scan())
    since = events[0].time if events else None
    if args.json:
        common.print_json(dataclasses.asdict(total) | {"store_bytes": size, "since": since})
        return
    print(f"Store {store.folder}, {common.size_text(size)}")
    if since is None:
        print("Nothing has been served from it yet. Start with: preheat run SCRIPT")
        return
    print(f"Frames served since {time.strftime('%Y-%m-%d %H:%M', time.localtime(since))}\n")
    rows = [
        ("direct hits", total.direct_hits),
        ("graph hits", total.graph_hits),
        ("compiles", total.compiles),
        ("eager fallbacks", total.eager_fallbacks),
        ("misses", sum(total.misses.values())),
        *((f"  {reason}", count) for reason, count in sorted(total.misses.items(), key=lambda item: -item[1])),
        ("time saved", common.duration_text(total.seconds_saved)),
    ]
    common.print_table(("", ""), rows, right=[1])


def why(args: argparse.Namespace) -> None:
    """Say how each recent miss differs from the nearest stored entry"""
    import msgspec

    from preheat.runtime import stores
    from preheat.store import journal

    misses = [event for event in journal.read(stores.local().root) if event.reason]
    shown = misses[-args.last :]
    if args.json:
        common.print_json([msgspec.structs.asdict(event) for event in shown])
        return
    if len(shown) < len(misses):
        print(f"The last {len(shown)} of {len(misses)} misses; -n shows more.\n")
    print(
        "\n\n".join(f"{common.age_text(it.time)}: {common.printable(journal.describe(it))}" for it in shown)
        or "No misses are recorded."
    )


def add_commands(commands: Any) -> None:
    parser = common.add_command(commands, "why", why)
    parser.add_argument("-n", "--last", type=common.positive, default=10, metavar="N", help="how many (default: 10)")
    common.add_json_flag(parser)
    parser = common.add_command(commands, "stats", stats)
    parser.add_argument("--reset", action="store_true", help="start counting again; entries are kept")
    common.add_json_flag(parser)
