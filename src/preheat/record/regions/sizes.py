"""Lets a piece that was compiled for some dynamic sizes serve another, whose sizes are other symbols.

The layers of a key-value cache are an example: each has a length of its own. The compilers may have used all that was
known about the first piece's symbols, so all of that is required of the second's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def facts_about(env: Any, symbols: Mapping[Any, Any]) -> list[Any]:
    """Returns what is known about the symbols among themselves, as SymPy conditions."""
    asserts = (each.expr for group in env.deferred_runtime_asserts.values() for each in group)
    known = [*(guard.expr for guard in env.guards), *asserts]
    known += [env.replace(each) for each in known]
    facts = [each for each in known if each.free_symbols and each.free_symbols <= symbols.keys()]
    for symbol in symbols:
        bounds = env.var_to_range[symbol]
        facts += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        facts += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return list(dict.fromkeys(facts))


def require(env: Any, facts: list[Any], renamed: Mapping[Any, Any]) -> bool:
    """Makes the facts guards of the trace, on the new symbols. Returns False if one fails for the present sizes."""
    wanted = [fact.xreplace(renamed) for fact in facts]
    values = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return all(each.xreplace(values) for each in wanted) and all(map(env.evaluate_expr, wanted))
