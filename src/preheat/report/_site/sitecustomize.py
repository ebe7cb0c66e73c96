"""``preheat report`` puts this folder on PYTHONPATH, before the one that ``preheat run`` uses."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    # A child may be another Python, in which preheat is not installed.
    if importlib.util.find_spec("preheat") is not None:
        from preheat.report.program import begin

        begin()


_start()
