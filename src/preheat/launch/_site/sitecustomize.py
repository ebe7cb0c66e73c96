"""Starts preheat in the program and in its Python children. The commands put this folder on PYTHONPATH.

Any Python 3 may read this file, and it may lack preheat. Whatever happens here, its program must run.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _say_unserved(problem: str) -> None:
    if sys.stderr is not None:
        print(f"preheat: {sys.executable} runs without preheat, since {problem}", file=sys.stderr)


class _AtTorch:
    """Says that the program is not served, when it imports torch."""

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and self.problem:
            _say_unserved(self.problem)
            self.problem = ""


def _install() -> str:
    """Starts preheat. Returns why that cannot be done, or "" if it is done."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return "it is older than Python 3.11"
    if importlib.util.find_spec("preheat") is None:
        return "preheat is not installed for it"
    try:
        from preheat.runtime.install import install

        if os.environ.get("_PREHEAT_GATE"):
            from preheat.launch import gate_log

            gate_log.start()
    except ImportError as error:
        return f"preheat cannot be imported there ({error})"
    install()
    return ""


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The command sets this, and the first Python takes it away. preheat.pth knows the name too.
    is_outermost = os.environ.pop("_PREHEAT_START", None) is not None
    search_path = os.environ.get("PYTHONPATH", "")
    if is_outermost and here not in search_path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (here, search_path)))
    problem = _install()
    if problem:
        # Not at once: a program's helpers, such as a cloud's command line, have a Python of their own and no torch.
        sys.meta_path.insert(0, _AtTorch(problem))
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    if not problem and os.environ.get("_PREHEAT_REPORT"):
        from preheat.report.program import begin

        begin(is_outermost)


_start()
