"""The counters of ``preheat.stats()`` as Prometheus metrics. It needs the extra ``metrics``."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat import counters
from preheat.errors import PreheatError, SettingsError
from preheat.host.reporter import Counts, Reporter, flat
from preheat.notices import warn_once
from preheat.process import SharedState

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric
    from prometheus_client.registry import Collector

__all__ = ["register"]

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class _Family(NamedTuple):
    name: str
    about: str
    # The labels' values, by the name of their counter. Each series exists from the start, or Prometheus would not see
    # its first increase.
    series: dict[str, list[str]]
    labels: tuple[str, ...] = ()


_FAMILIES = (
    _Family(
        "preheat_calls",
        "Outermost calls of compiled functions.",
        {"compiled_calls": ["compiled"], "eager_calls": ["eager"]},
        ("ran",),
    ),
    _Family(
        "preheat_variants",
        "Variants of frames, by how each was served.",
        {f"{it}s": [it] for it in ("direct_hit", "graph_hit", "compile", "eager_fallback")},
        ("outcome",),
    ),
    _Family(
        "preheat_misses",
        "Lookups with no direct hit.",
        {f"misses.{it}": [it.value] for it in counters.Reason},
        ("reason",),
    ),
    _Family("preheat_saved_seconds", "Compile time of what was loaded, less its load time.", {"seconds_saved": []}),
    _Family("preheat_kernels_built", "C++ kernels that the store lacked.", {"kernels_built": []}),
    _Family("preheat_confirmed", "Entries of an earlier release that a trace confirmed.", {"confirmed": []}),
    _Family("preheat_remote_hits", "Entries and graphs used from the remote store.", {"remote_hits": []}),
    _Family("preheat_remote_uploads", "Records sent to the remote store.", {"remote_uploads": []}),
    _Family(
        "preheat_remote_failures",
        "Failed requests to the remote store.",
        {f"remote_failures.{it}": [it.value] for it in counters.Cause},
        ("cause",),
    ),
)


class _ThisProcess:
    """A collector of this process's counters, which it reads at each scrape."""

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily

        counts = flat(counters.stats())
        for family in _FAMILIES:
            metric = CounterMetricFamily(family.name, family.about, labels=family.labels)
            for name, values in family.series.items():
                metric.add_metric(values, counts.get(name, 0))
            yield metric


class _Files(Reporter):
    """Copies the counters to prometheus_client's files, where every worker of a server can read them."""

    def __init__(self) -> None:
        super().__init__()
        self._series: dict[str, Any] = {}
        self._copied: dict[str, float] = {}

    def start(self) -> None:
        from prometheus_client import Counter

        with self.lock:
            for family in () if self.is_started else _FAMILIES:
                metric = Counter(family.name, family.about, family.labels, registry=None)
                self._series |= {name: metric.labels(*it) if it else metric for name, it in family.series.items()}
            super().start()

    def send(self, counts: Counts) -> bool:
        try:
            for name in counts.keys() & self._series.keys():
                if (more := counts[name] - self._copied.get(name, 0)) > 0:
                    self._series[name].inc(more)
                    self._copied[name] = counts[name]
        except OSError as error:
            warn_once("metrics", f"the metrics of this process cannot be written to {_FOLDER_VARIABLE}: {error}")
            return False
        return True

    def before_fork(self) -> None:
        # prometheus_client has one lock for all its files. A child must not inherit it held by our thread.
        self.lock.acquire()
        super().before_fork()

    def after_fork_in_parent(self) -> None:
        self.lock.release()

    def after_fork(self) -> None:
        self._copied = {}
        super().after_fork()


class _AllProcesses:
    """A collector of the sums over all processes that share prometheus_client's folder."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = weakref.ref(registry)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.multiprocess import MultiProcessCollector

        _Files.get().update()
        others = tuple(getattr(self._registry(), "_collector_to_names", ()))
        # That collector gives all that is in the files, and a scrape must not hold a series twice.
        if not any(isinstance(it, MultiProcessCollector) for it in others):
            names = {family.name for family in _FAMILIES}
            files: Any = MultiProcessCollector
            yield from (metric for metric in files(None).collect() if metric.name in names)


class _Registered(SharedState):
    def __init__(self) -> None:
        self.collectors: weakref.WeakKeyDictionary[CollectorRegistry, Collector] = weakref.WeakKeyDictionary()


def _collector_for(registry: CollectorRegistry) -> Collector:
    from prometheus_client import values

    if not getattr(values.ValueClass, "_multiprocess", False):
        if _FOLDER_VARIABLE in os.environ:
            problem = f"{_FOLDER_VARIABLE} was set after prometheus_client was imported"
            warn_once("metrics", f"{problem}, so the metrics are of one process alone; set it before Python starts")
        return _ThisProcess()
    folder = os.environ.get(_FOLDER_VARIABLE) or os.environ.get(_FOLDER_VARIABLE.lower(), "")
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise SettingsError(f"{_FOLDER_VARIABLE} is {folder!r}, which is not a folder that can be written")
    _Files.get().start()
    return _AllProcesses(registry)


def register(registry: CollectorRegistry | None = None) -> Collector:
    """Adds preheat's metrics to a registry, by default prometheus_client's own. Returns their collector.

    With ``PROMETHEUS_MULTIPROC_DIR`` set, they are sums over all processes that have called this, and their forks.
    """
    try:
        import prometheus_client
    except ImportError:
        raise PreheatError("metrics need prometheus_client: pip install 'preheat[metrics]'") from None
    registry = prometheus_client.REGISTRY if registry is None else registry
    collectors = _Registered.get().collectors
    # A server may import its application twice, once as __main__.
    if registry not in collectors:
        collectors[registry] = _collector_for(registry)
    if collectors[registry] not in getattr(registry, "_collector_to_names", ()):
        registry.register(collectors[registry])
    return collectors[registry]
