"""The shape of the source tree. import-linter holds the order of the packages; these hold what it cannot see."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_FILES = 20
COMPILER = re.compile(r"torch\._(dynamo|inductor|functorch)\b")

# The modules outside compat and record that may name Dynamo, Inductor or functorch, and why.
MAY_NAME_THE_COMPILER = {
    "preheat.replay.identity.ambient": "it compares their settings and tables where the program has imported them",
    "preheat.testing.torch_caches": "a sandbox isolates Inductor's and AOTAutograd's own caches",
}


def modules_in(source):
    names = {file: file.relative_to(source).with_suffix("").parts for file in source.rglob("*.py")}
    return {".".join(parts).removesuffix(".__init__"): ast.parse(file.read_text()) for file, parts in names.items()}


@pytest.fixture(scope="module")
def modules():
    return modules_in(ROOT / "src")


def dotted_names(tree):
    """Every name that is imported, at any depth and under any condition, and every string that begins as one does."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^\w+(?:\.\w+)+(?=$|:|\.$)", node.value)


def import_graph(modules):
    def home(name):
        # A name in a string is a module only if it is one exactly. `from a import b` may also take b out of a.
        return next((each for each in (name, name.rpartition(".")[0]) if each in modules), None)

    def imported(tree):
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        return {home(name) for name in dotted_names(tree) if name in modules or name not in strings}

    return {name: imported(tree) - {None, name} for name, tree in modules.items()}


def cycle_in(modules):
    try:
        graphlib.TopologicalSorter(import_graph(modules)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_file_imports_itself_by_way_of_others(modules):
    assert len(modules) > 100
    assert cycle_in(modules) == []


@pytest.mark.parametrize(
    "way_back",
    [
        "def f():\n    from pkg import a",
        "if TYPE_CHECKING:\n    from pkg.a import Thing",
        "importlib.import_module('pkg.a')",
        "HOMES = {'pkg.a': ()}",
    ],
)
def test_hidden_cycle_is_found(way_back):
    assert set(cycle_in({"pkg.a": ast.parse("import pkg.b"), "pkg.b": ast.parse(way_back)})) == {"pkg.a", "pkg.b"}


def test_no_folder_is_too_full():
    files = (file for top in ("src", "tests", "benchmarks") for file in (ROOT / top).rglob("*.py"))
    counts = collections.Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def names_the_compiler(tree):
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return any(map(COMPILER.match, [*dotted_names(tree), *attributes]))


def test_only_compat_record_and_listed_modules_reach_into_the_compiler(modules):
    others = {name: tree for name, tree in modules.items() if not name.startswith(("preheat.compat", "preheat.record"))}
    assert {name for name, tree in others.items() if names_the_compiler(tree)} == MAY_NAME_THE_COMPILER.keys()


def owns_state(tree):
    """Whether a module rebinds a global, or can register a fork or exit hook."""
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    imported = {part for name in dotted_names(tree) for part in name.split(".")}
    has_hook = "atexit" in imported or "register_at_fork" in attributes | imported
    return has_hook or any(isinstance(node, ast.Global) for node in ast.walk(tree))


def test_only_the_process_has_hooks_and_variables_that_are_rebound(modules):
    assert [name for name, tree in modules.items() if owns_state(tree)] == ["preheat.process"]


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import atexit", True),
        ("from atexit import register", True),
        ("os.register_at_fork(before=f)", True),
        ("from os import register_at_fork", True),
        ("def f():\n    global count", True),
        ("weakref.finalize(code, f).atexit = False", False),
    ],
)
def test_hidden_state_is_found(source, is_found):
    assert owns_state(ast.parse(source)) is is_found
