"""The command: `PYTHONPATH=tests python -m hunt`."""

import argparse
import os
import random
import sys

from hunt.catalogue import PRELUDE
from hunt.compose import generate
from hunt.run import SOURCE, hunt


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="hunt", description="Looks for stale hits in generated programs.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--count", type=positive, default=5000, help="how many programs (default: 5000)")
    parser.add_argument("--jobs", type=positive, default=min(os.cpu_count() or 1, 8), help="processes at a time")
    parser.add_argument("--only", type=int, nargs="+", metavar="INDEX", help="run just these programs")
    parser.add_argument("--show", type=int, metavar="INDEX", help="print a program and its changes, and run nothing")
    parser.add_argument("--source", default=SOURCE, metavar="FOLDER", help="the src folder of the preheat to test")
    parser.add_argument("--examples", type=int, default=30, help="most programs to print (default: 30)")
    return parser.parse_args()


def show(program):
    print(f"# {', '.join(map(str, program.parts))}\n{PRELUDE}\n{program.source()}")
    for version, change in enumerate(program.changes, 1):
        print(f"# change {version}, to {program.parts[change.part]}:")
        print("\n".join(f"# {line}" for line in program.difference(version).splitlines()))


def main():
    arguments = parse_arguments()
    if arguments.show is not None:
        show(generate(arguments.seed, arguments.show))
        return 0
    print(f"Hunting with --seed {arguments.seed}", flush=True)
    report = hunt(arguments.seed, arguments.only or range(arguments.count), arguments.jobs, arguments.source)
    print(report.findings(arguments.examples), report.summary(), sep="\n")
    return 1 if report.wrong else 0


if __name__ == "__main__":
    sys.exit(main())
