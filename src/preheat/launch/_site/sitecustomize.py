"""Starts preheat in the program and in its Python children. The commands put this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # A child may be another Python, in which preheat is not installed.
    has_preheat = importlib.util.find_spec("preheat") is not None
    if has_preheat:
        from preheat.runtime.install import install

        install()
        if os.environ.get("_PREHEAT_GATE"):
            from preheat.launch import gate_log

            gate_log.start()
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    if has_preheat and os.environ.get("_PREHEAT_REPORT"):
        from preheat.report.program import begin

        begin()


_start()
