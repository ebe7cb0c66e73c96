"""Notes each graph's figures and each graph break as Dynamo meets them, whatever the back end.

The hooks only look, and stay in place: a report may begin at any time after a compile.
"""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import convert_frame
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from preheat.entry.figures import Break, Figures, line_checksum
from preheat.notices import logger
from preheat.record import figures
from preheat.replay import meter
from preheat.replay.bytecode import original_of
from preheat.replay.fingerprint import module_name

_LONGEST_TEXT = 400
_FOLDERS = re.compile(r"(?<![\w:/])/(?:[^\s/'\"`]+/)+|(?: at)? 0x[0-9a-f]{6,}")


@dataclass
class Notes:
    """Those of one frame."""

    figures: Figures | None = None
    breaks: list[Break] = field(default_factory=list)


# By the id of the frame's code.
_collecting: dict[int, Notes] = {}


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """A report can do without a note. No compile and no entry may fail for one."""
    try:
        yield
    except Exception:
        logger.debug("a note for reports was not taken", exc_info=True)


def _section(message: str, label: str) -> str:
    found = re.search(rf"^  {label}: (.*(?:\n    .*)*)", message, flags=re.M)
    return _FOLDERS.sub("", " ".join(found[1].split()))[:_LONGEST_TEXT] if found else ""


def describe(message: str) -> tuple[str, str, str]:
    """The reason, detail and hint in one of Dynamo's messages. Its first break is the cause of any others."""
    titles = re.findall(r"^(\S.*)\n(?:  Higher Order.*\n)?  Explanation:", message, flags=re.M)
    first = _FOLDERS.sub("", titles[0] if titles else message.strip().partition("\n")[0])[:_LONGEST_TEXT]
    reason = f"{first} ({titles[-1][0].lower()}{titles[-1][1:]})" if len(titles) > 1 else first
    return reason, _section(message, "Explanation"), _section(message, "Hint")


def _note_break(code: types.CodeType, scope: Mapping[str, Any], line: int, message: str, skips: bool) -> None:
    place = (module_name(scope.get("__name__")), original_of(code).co_name, line)
    found = Break(*place, line_checksum(code.co_filename, line), *describe(message), skips, line - code.co_firstlineno)
    meter.breaks[found] = None
    if id(code) in _collecting and found not in _collecting[id(code)].breaks:
        _collecting[id(code)].breaks.append(found)


@functools.cache
def install() -> None:
    call_back_end, log_break = OutputGraph.call_user_compiler, InstructionTranslatorBase.log_graph_break
    convert = convert_frame._compile

    def calling_back_end(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _harmless():
            found = meter.figures[graph.meta["backend_id"]] = figures.of_graph(graph)
            _collecting.get(id(output.root_tx.f_code), Notes()).figures = found
        return call_back_end(output, graph, *args, **kwargs)

    def logging_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> Any:
        with _harmless():
            root = tracer.output.root_tx
            skips = "skipping the" in reason.partition("\n")[0].lower()
            _note_break(root.f_code, root.f_globals, root.lineno, getattr(exc, "msg", str(exc)), skips)
        return log_break(tracer, code_options, reason=reason, exc=exc)

    @functools.wraps(convert)
    def converting(code: types.CodeType, scope: Any, *args: Any, **kwargs: Any) -> Any:
        meter.last_traced = original_of(code).co_qualname
        try:
            return convert(code, scope, *args, **kwargs)
        except Unsupported as error:
            with _harmless():
                # The recompile limit is one of the few that Dynamo does not log as a graph break.
                if not error.logged:
                    _note_break(code, scope, code.co_firstlineno, error.msg, skips=True)
            raise

    OutputGraph.call_user_compiler = calling_back_end
    InstructionTranslatorBase.log_graph_break = logging_break
    convert_frame._compile = converting


@contextlib.contextmanager
def collecting(code: types.CodeType) -> Iterator[Notes]:
    with _harmless():
        install()
    notes = _collecting[id(code)] = Notes()
    try:
        yield notes
    finally:
        _collecting.pop(id(code), None)
