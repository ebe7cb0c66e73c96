"""Made-up records for tests of bundles."""

from preheat.compat import version
from preheat.entry import target
from preheat.entry.digest import of_content, of_inputs
from preheat.entry.records import RECORDER, Action, Entry, Graph, Kernel, Record, Tuning
from preheat.host import stores
from preheat.replay.identity import ambient
from preheat.store.signing import Signer

HERE = {"torch": version.torch_build(), "python": target.python_abi(), "system": target.system()}


class Profile(Record, frozen=True, kw_only=True):
    kind = "profiles"
    job: str


def stored_frame(name, threads=None, **needs):
    """Stores all that one compile would, and returns the entry's key."""
    cache, built_for = stores.current(), target.Target(**HERE | needs)
    blobs = {of_content(data): data for data in (f"{part} of {name} {needs}".encode() * 20 for part in "pkb")}
    program, kernel, body = blobs
    cache.publish(of_inputs(kernel), Kernel(blobs=[kernel], target=built_for), blobs)
    graph = Graph(
        blobs=[program, kernel], target=built_for, program=program, shape_guards="", mutated_inputs=[], seconds=1.0
    )
    cache.publish(of_inputs(program), graph, blobs)
    cache.publish(program, Tuning(files={"a/b.best_config": b"{}"}), {})
    state = {ambient.THREADS: str(threads)} if threads else {}
    parts = {"blobs": list(blobs), "program": program, "body": body, "ambient": state, "recorder": RECORDER}
    entry = Entry(name=name, action=Action.RUN, code="", target=built_for, created=1, **parts)
    return cache.publish(of_inputs(name), entry, blobs)


def stored_profile(job):
    return stores.current().publish(of_inputs(job, "made up"), Profile(job=job), {})


def everything(store):
    return {item.key: store.get(item.key) for item in store.scan()}


def key_pair(file):
    signer = Signer.generate()
    signer.save(file)
    return file, signer.public_key
