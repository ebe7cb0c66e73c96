"""``preheat profile``."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import TYPE_CHECKING, Any

from preheat import process, settings, wording
from preheat.cli import common
from preheat.errors import PreheatError, SettingsError

if TYPE_CHECKING:
    from preheat.profile.model import Profile
    from preheat.profile.storage import ProfileStore

_SETTINGS = (*common.STORE_SETTINGS, "remote", "timeout", "job", "tag")


def _profile_store(job: str, tag: str, writing: bool = False) -> ProfileStore:
    from preheat.host import stores
    from preheat.profile.storage import ProfileStore

    stores.local()  # Raises if the store cannot be trusted.
    cache = stores.current()
    if cache is None or (writing and cache.readonly):
        raise PreheatError(f"the store at {stores.folder()} cannot be written")
    return ProfileStore(cache, job, tag)


def stored_jobs() -> list[tuple[str, str]]:
    from preheat.profile.storage import jobs_in

    return jobs_in(_profile_store("", "").cache)


def job_text(job: str, tag: str) -> str:
    return wording.printable(job + (f" (tag {tag})" if tag else ""))


def _chosen_jobs() -> list[tuple[str, str]]:
    wanted = settings.current()
    if wanted.job:
        return [(wanted.job, wanted.tag)]
    if found := [(job, tag) for job, tag in stored_jobs() if wanted.tag in ("", tag)]:
        return found
    hint = (
        "; name the job with --job to ask the remote store"
        if wanted.remote
        else "; record one with: preheat run SCRIPT"
    )
    raise PreheatError(f"the store has no profiles{hint}")


def _one_job() -> tuple[str, str]:
    jobs = _chosen_jobs()
    if len(jobs) > 1:
        raise SettingsError(f"choose a job with --job and --tag: {', '.join(job_text(*each) for each in jobs)}")
    return jobs[0]


def _load(job: str, tag: str, rank: int | None = None) -> Profile:
    store = _profile_store(job, tag)
    profile = store.load()
    for fault in store.faults:
        print(f"preheat: {fault}", file=sys.stderr)
    if not profile.frames:
        others = ", ".join(job_text(*each) for each in stored_jobs()) or "none"
        raise PreheatError(f"there is no profile of the job {job_text(job, tag)}; the store has: {others}")
    return profile if rank is None else profile.of_rank(rank)


def _profiles(args: argparse.Namespace) -> list[Profile]:
    from preheat.profile import file

    if args.file is None:
        return [_load(job, tag, args.rank) for job, tag in _chosen_jobs()]
    profile = file.read(args.file)
    return [profile if args.rank is None else profile.of_rank(args.rank)]


def _summary(profile: Profile) -> str:
    runs = {name for frame in profile.frames.values() for name in frame.runs}
    counts = ((len(profile.frames), "frame"), (profile.calls, "call"), (len(runs), "run"))
    return ", ".join(wording.counted(*each) for each in counts)


def show(args: argparse.Namespace) -> None:
    """Show the sizes that each frame has met, and what caused each recompile"""
    from preheat.cli import profile_tables
    from preheat.profile import file

    if args.json:
        if args.file is None:
            _one_job()
        print(file.encode(_profiles(args)[0]).decode(), end="")
        return
    for number, profile in enumerate(_profiles(args)):
        print("\n" * bool(number) + f"Job {job_text(profile.job or '(unnamed)', profile.tag)}: {_summary(profile)}")
        profile_tables.print_frames(profile)


def plan(args: argparse.Namespace) -> None:
    """Show the variants that the profile calls for, and the share of calls that each covers"""
    from preheat.cli import profile_tables
    from preheat.profile import planner
    from preheat.replay import collector

    with collector.paused():
        plans = [(it, planner.plan(it, settings.current().static_budget)) for it in _profiles(args)]
    if args.json:
        fields = ("frame", "inputs", "static", "calls", "share")
        listed = (
            {"job": of.job} | {name: getattr(it, name) for name in fields} for of, variants in plans for it in variants
        )
        common.print_json(list(listed))
        return
    for number, (profile, variants) in enumerate(plans):
        print("\n" * bool(number) + f"Job {job_text(profile.job or '(unnamed)', profile.tag)}: {_summary(profile)}\n")
        profile_tables.print_plan(variants)


def export(args: argparse.Namespace) -> None:
    """Write a job's profile to a JSON file, or print it as a value for TORCH_COMPILE_DYNAMIC_SOURCES"""
    from preheat.profile import file, names

    if args.file is None and not args.dynamic_sources:
        raise SettingsError("give a file to write, or --dynamic-sources")
    profile = _load(*_one_job(), args.rank)
    if args.dynamic_sources:
        value, unmatched = names.dynamic_sources(profile)
        for source, reason in unmatched.items():
            print(wording.printable(f"preheat: left out {source}: {reason}"), file=sys.stderr)
        if args.file in (None, "-"):
            print(wording.printable(value))
        else:
            with open(args.file, "w", encoding="utf-8") as stream:
                print(value, file=stream)
    elif args.file == "-":
        print(file.encode(profile).decode(), end="")
    else:
        file.write(profile, args.file)
        print(f"Wrote the profile of {job_text(profile.job, profile.tag)} to {args.file}: {_summary(profile)}")


def import_files(args: argparse.Namespace) -> None:
    """Merge profile files into the store, each under the job that it names, or under --job"""
    from preheat.profile import file, model

    wanted = settings.current()
    by_job: dict[tuple[str, str], list[Profile]] = {}
    # All are read before any is stored, so that one bad file changes nothing.
    for name in args.files:
        profile = file.read(name)
        if not (wanted.job or profile.job):
            raise SettingsError(f"{name} names no job; give one with --job")
        by_job.setdefault((wanted.job or profile.job, wanted.tag or profile.tag), []).append(profile)
    for (job, tag), profiles in by_job.items():
        store, whole = _profile_store(job, tag, writing=True), model.merge(*profiles)
        key = store.add(whole)
        if args.replace:
            store.clear(but=key)
        print(f"Imported into the job {job_text(job, tag)}: {_summary(whole)}")
    process.flush()


def merge(args: argparse.Namespace) -> None:
    """Merge profile files into one; a run that is in several counts once"""
    from preheat.profile import file, model

    whole = model.merge(*map(file.read, args.files))
    whole = dataclasses.replace(whole, job=args.job or whole.job)
    if args.output in (None, "-"):
        print(file.encode(whole).decode(), end="")
    else:
        file.write(whole, args.output)
        print(f"Wrote {args.output}: {_summary(whole)}")


def diff(args: argparse.Namespace) -> None:
    """Show how calls have drifted from one profile to another, or to the store's"""
    from preheat.cli import profile_tables
    from preheat.profile import drift, file

    before, wanted = file.read(args.before), settings.current()
    if args.after is not None:
        after = file.read(args.after)
    else:
        after = _load(*(_one_job() if wanted.job or not before.job else (before.job, wanted.tag or before.tag)))
    found = drift.drift(before, after)
    if args.json:
        common.print_json([dataclasses.asdict(each) for each in found])
    else:
        profile_tables.print_drift(found)


def reset(args: argparse.Namespace) -> None:
    """Forget a job's profile, in the remote store too; compiled entries are kept"""

    for job, tag in stored_jobs() if args.all else [_one_job()]:
        had_one = _profile_store(job, tag, writing=True).clear()
        print(f"{'Forgot the' if had_one else 'There is no'} profile of the job {job_text(job, tag)}")
    process.flush()


def _add_rank_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", type=int, metavar="N", help="only the calls of this rank")


def add_commands(commands: Any) -> None:
    about = "Work on shape profiles"
    group = commands.add_parser("profile", help=about, description=about)
    inner = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, action, flags in (("show", show, _SETTINGS), ("plan", plan, (*_SETTINGS, "static_budget"))):
        parser = common.add_command(inner, name, action, flags)
        parser.add_argument("file", nargs="?", metavar="FILE", help="a profile file (default: the store's profiles)")
        _add_rank_flag(parser)
        common.add_json_flag(parser)
    parser = common.add_command(inner, "export", export, _SETTINGS)
    parser.add_argument("file", nargs="?", metavar="FILE", help="the file to write, or - for standard output")
    parser.add_argument("--dynamic-sources", action="store_true", help="as a value for TORCH_COMPILE_DYNAMIC_SOURCES")
    _add_rank_flag(parser)
    parser = common.add_command(inner, "import", import_files, _SETTINGS)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--replace", action="store_true", help="in place of the job's profile, as after an edit")
    parser = common.add_command(inner, "merge", merge, ("job",))
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write (default: standard output)")
    parser = common.add_command(inner, "diff", diff, _SETTINGS)
    parser.add_argument("before", metavar="BEFORE")
    parser.add_argument("after", nargs="?", metavar="AFTER", help="default: the store's profile of the same job")
    common.add_json_flag(parser)
    parser = common.add_command(inner, "reset", reset, _SETTINGS)
    parser.add_argument("--all", action="store_true", help="the profiles of every job in the local store")
