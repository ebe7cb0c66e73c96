"""Receives what the driver is asked to do: notes it, and runs it or keeps it for a CUDA graph."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys

import numpy as np
from torch.utils._pytree import tree_map

from standin import interpreter, ptx

BASE, ARENA = 0x500000000000, 16 << 30
LOAD, LAUNCH, NATIVE, COPY, SET, BEGIN_CAPTURE, END_CAPTURE, GRAPH_LAUNCH = range(8)
_u64 = ctypes.c_uint64


class _Event(ctypes.Structure):
    _fields_ = [("kind", _u64), ("device", _u64), ("stream", _u64), ("name", ctypes.c_char_p), ("data", _u64)]
    _fields_ += [("size", _u64), ("target", _u64), ("dims", _u64 * 6), ("shared", _u64), ("attributes", _u64)]
    _fields_ += [("params", ctypes.POINTER(ctypes.c_void_p))]


_library = ctypes.CDLL("libcuda.so.1")
arena = ctypes.c_void_p.in_dll(_library, "standin_arena").value
_clock = ctypes.c_double.in_dll(_library, "standin_clock")
_memory = np.frombuffer((ctypes.c_char * ARENA).from_address(arena), np.uint8)
_graphs, _capture = {}, []
events = []


@contextlib.contextmanager
def tracing():
    """The events of a block. Pointers become "p<n>%<alignment>", numbered as they first appear."""
    first, seen, trace = len(events), {}, []
    yield trace

    def shown(value):
        is_pointer = type(value) is int and 0 <= value - BASE < ARENA
        return f"p{seen.setdefault(value, len(seen))}%{value % 16}" if is_pointer else value

    trace += tree_map(shown, events[first:])


@functools.cache
def _kernel(address, size, name):
    """The digest is of the instructions, since a cubin's own bytes name the folder that it was built in."""
    kernel = ptx.Kernel(ctypes.string_at(address, size), name)
    return hashlib.sha256(repr(kernel.code).encode()).hexdigest()[:12], kernel


def enqueue(work):
    _capture[0].append(work) if _capture else work()


def _launch(event):
    name, dims, shared = event.name.decode(), list(event.dims), event.shared
    digest, kernel = _kernel(event.data, event.size, name)
    params = [ctypes.string_at(event.params[i], size) for i, (_, size, _) in enumerate(kernel.params)]
    values = [int.from_bytes(each, "little") for each in params]
    stream = "side" if event.stream else "default"
    events.append(["launch", name, digest, dims[:3], dims[3], shared, event.attributes, event.device, stream, values])
    # A made-up duration, the same in every process with the same seed, and long enough to keep benchmarks short.
    shape = f"{os.environ.get('STANDIN_SEED')} {name} {dims} {len(kernel.code)}"
    duration = 100 + hashlib.sha256(shape.encode()).digest()[0]

    def work():
        _clock.value += duration
        interpreter.run(kernel, dims[:3], dims[3:], shared, params, _memory, BASE)

    enqueue(work)


def _handle(pointer):
    event = pointer.contents
    try:
        if event.kind == LAUNCH:
            _launch(event)
        elif event.kind == LOAD:
            events.append(["load", hashlib.sha256(ctypes.string_at(event.data, event.size)).hexdigest()[:12]])
        elif event.kind == NATIVE:
            events.append(["not run", event.name.decode()[:80]])
        elif event.kind == COPY:
            enqueue(functools.partial(ctypes.memmove, event.target, event.data, event.size))
        elif event.kind == SET:
            enqueue(functools.partial(ctypes.memset, event.target, event.shared, event.size))
        elif event.kind == BEGIN_CAPTURE:
            events.append(["begin capture"])
            _capture.append([])
        elif event.kind == END_CAPTURE:
            events.append(["end capture"])
            _graphs[event.target] = _capture.pop()
        elif event.kind == GRAPH_LAUNCH:
            events.append(["graph launch", len(_graphs[event.target])])
            for work in _graphs[event.target]:
                work()
    except Exception as error:
        print(f"stand-in: {event.name}: {error!r}", file=sys.stderr)
        return 719
    return 0


def seconds():
    """The GPU's clock."""
    return _clock.value / 1000


def spend(seconds):
    """Queues work that takes this long on the GPU, and no time on the host."""
    enqueue(lambda: setattr(_clock, "value", _clock.value + seconds * 1000))


def is_capturing():
    return bool(_capture)


_hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Event))(_handle)


def install():
    """Returns the functions that the driver will call."""
    ctypes.c_void_p.in_dll(_library, "standin_hook").value = ctypes.cast(_hook, ctypes.c_void_p).value
    return [_handle]
