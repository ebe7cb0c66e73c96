"""Notes each graph's figures and each graph break as Dynamo meets them, whatever the back end.

The hooks only look, and stay in place: a report may begin at any time after a compile.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import convert_frame
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from preheat import process
from preheat.compat import patches
from preheat.entry.figures import Break, Figures, line_checksum
from preheat.notices import logger
from preheat.process import SharedState
from preheat.record.trace import figures
from preheat.replay.bytecode import original_of
from preheat.replay.identity.fingerprint import module_name
from preheat.replay.report_hooks import ReportHooks

_LONGEST_TEXT = 400
_SHORTEST_SECRET = 8
_FOLDERS = re.compile(r"(?<![\w:/])/(?:[^\s/'\"`]+/)+|(?: at)? 0x[0-9a-f]{6,}")


@dataclass
class Notes:
    """The figures of one frame's graph, and the breaks that its trace met."""

    figures: Figures | None = None
    breaks: list[Break] = field(default_factory=list)


class _Collecting(SharedState):
    """The notes of the frames that are being traced, by the id of their code."""

    def __init__(self) -> None:
        self.notes: dict[int, Notes] = {}


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """Logs and drops any error of the block. No compile and no entry may fail for the sake of a note."""
    try:
        yield
    except Exception:
        logger.debug("a note for reports was not taken", exc_info=True)


def _section(message: str, label: str) -> str:
    found = re.search(rf"^  {label}: (.*(?:\n    .*)*)", message, flags=re.M)
    return _FOLDERS.sub("", " ".join(found[1].split()))[:_LONGEST_TEXT] if found else ""


def _without_environment(message: str) -> str:
    """Returns a message with ``$NAME`` in place of each long value in the environment, which may be a secret."""
    for name, value in sorted(os.environ.copy().items(), key=lambda item: -len(item[1])):
        # Folders are cut from the texts anyway, and only while they still look like folders.
        if len(value) >= _SHORTEST_SECRET and value in message and not os.path.isdir(value):
            message = message.replace(value, f"${name}")
    return message


def describe(message: str) -> tuple[str, str, str]:
    """Returns the reason, detail and hint in one of Dynamo's messages. Its first break is the cause of any others."""
    message = _without_environment(message)
    titles = re.findall(r"^(\S.*)\n(?:  Higher Order.*\n)?  Explanation:", message, flags=re.M)
    first = _FOLDERS.sub("", titles[0] if titles else message.strip().partition("\n")[0])[:_LONGEST_TEXT]
    reason = f"{first} ({titles[-1][0].lower()}{titles[-1][1:]})" if len(titles) > 1 else first
    return reason, _section(message, "Explanation"), _section(message, "Hint")


def _note_break(code: types.CodeType, scope: Mapping[str, Any], line: int, message: str, skips: bool) -> None:
    original = original_of(code)
    place = (module_name(scope.get("__name__")), original.co_name, line, line_checksum(code.co_filename, line))
    found = Break(*place, *describe(message), skips, line - code.co_firstlineno, original.co_qualname)
    ReportHooks.get().breaks[found] = None
    if (notes := _Collecting.get().notes.get(id(code))) is not None and found not in notes.breaks:
        notes.breaks.append(found)


@process.once
def install() -> None:
    """Puts the hooks in place."""
    call_back_end, log_break = OutputGraph.call_user_compiler, InstructionTranslatorBase.log_graph_break
    convert = convert_frame._compile

    def calling_back_end(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _harmless():
            found = ReportHooks.get().figures[graph.meta["backend_id"]] = figures.of_graph(graph)
            _Collecting.get().notes.get(id(output.root_tx.f_code), Notes()).figures = found
        return call_back_end(output, graph, *args, **kwargs)

    def logging_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> Any:
        with _harmless():
            root = tracer.output.root_tx
            skips = "skipping the" in reason.partition("\n")[0].lower()
            _note_break(root.f_code, root.f_globals, root.lineno, getattr(exc, "msg", str(exc)), skips)
        return log_break(tracer, code_options, reason=reason, exc=exc)

    @functools.wraps(convert)
    def converting(code: types.CodeType, scope: Any, *args: Any, **kwargs: Any) -> Any:
        ReportHooks.get().last_traced = original_of(code).co_qualname
        try:
            return convert(code, scope, *args, **kwargs)
        except Unsupported as error:
            with _harmless():
                # The recompile limit is one of the few that Dynamo does not log as a graph break.
                if not error.logged:
                    _note_break(code, scope, code.co_firstlineno, error.msg, skips=True)
            raise

    patches.CALL_BACK_END.install(calling_back_end)
    patches.LOG_GRAPH_BREAK.install(logging_break)
    patches.CONVERT_FRAME.install(converting)


@contextlib.contextmanager
def collecting(code: types.CodeType) -> Iterator[Notes]:
    with _harmless():
        install()
    notes = _Collecting.get().notes[id(code)] = Notes()
    try:
        yield notes
    finally:
        _Collecting.get().notes.pop(id(code), None)
