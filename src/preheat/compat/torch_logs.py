"""Shows what preheat does in torch's own logs, which are otherwise silent on a hit. It imports no torch."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping

# Below Dynamo's logger, so that it has the handlers and the format that TORCH_LOGS sets up.
_logger = logging.getLogger("torch._dynamo.preheat")
_logger.setLevel(logging.INFO)


def note(name: str, text: str, details: Mapping[str, object]) -> None:
    """Logs ``text`` if TORCH_LOGS asks for anything, and adds an artifact to the trace if TORCH_TRACE is set."""
    if (logs := sys.modules.get("torch._logging._internal")) is None:
        return
    asked = logs.log_state
    if asked.artifact_names or any(level <= logging.INFO for _, level in asked.get_log_level_pairs()):
        _logger.info("preheat: %s", text)
    if getattr(logs.LOG_TRACE_HANDLER, "root_dir", None):
        about = {"name": f"preheat_{name}", "encoding": "json"}
        logs.trace_structured("artifact", lambda: about, payload_fn=lambda: dict(details), expect_trace_id=False)
