import importlib
import pkgutil
import re

import pytest
import torch
from support import cases

PROGRAMS = cases("changed.txt")
DECLINED = cases("declined.txt")


def since(version, *names):
    return dict.fromkeys(names, version)


# Earlier versions of Dynamo break the graph at these, or read them another way. Only the answers are compared there.
TRACED_SO_SINCE = {
    **since("2.12", "unpacked_with_vars", "names_of_a_module"),
    **since("2.12", "deep_copy_of_an_object", "deep_copy_of_numbers"),
    **since("2.13", "mutable_default", "package_now_installed", "methods_now_of_one_object", "arithmetic_on_a_hash"),
    **since("2.13", "setter_that_dynamo_runs", "annotations_of_a_class_without_a_source"),
}
# Earlier versions of plain torch.compile answer these differently from eager.
RIGHT_SINCE = {
    **since("2.12", "set_merged_into_a_dict"),
    **since("2.13", "nan_in_a_list", "storage_offset", "strided_view_under_another_name"),
}
# Only these releases of plain torch.compile answer differently from eager.
WRONG_IN = {"docstring_of_a_function_in_an_enum": "2.15."}
# Earlier versions of torch lack what these use.
POSSIBLE_SINCE = since("2.12", "user_lowering")


def only_answers_are_compared(project, name, source):
    if torch.__version__ < POSSIBLE_SINCE.get(name, "0"):
        pytest.skip("this version of torch lacks what the program uses")
    if torch.__version__ < RIGHT_SINCE.get(name, "0") or torch.__version__.startswith(WRONG_IN.get(name, ())):
        pytest.skip("this version of torch.compile is wrong here itself")
    if is_earlier := torch.__version__ < TRACED_SO_SINCE.get(name, "0"):
        for version in (0, 0, 1):
            project.write(source, version=version).run(VERSION=version)
    return is_earlier


def has_words(text, words):
    """Whether the words stand whole in the text, and not as a part of longer ones."""
    return re.search(rf"(?!(?<=\w)\w){re.escape(words)}(?!(?<=\w)\w)", text) is not None


@pytest.mark.table
@pytest.mark.parametrize("name", PROGRAMS)
def test_changed_program_gets_the_right_answer_and_the_reason(project, name):
    note, source = PROGRAMS[name]
    if only_answers_are_compared(project, name, source):
        return
    project.write(source).run()
    again = project.run(compiler=False)
    assert (list(again.served), again.misses) == (["direct_hits"], {}), project.why()
    (project.store / "v1" / "journal.jsonl").unlink()
    changed = project.write(source, version=1).run(VERSION=1)
    if note == "hit":
        assert (changed.served, changed.misses) == (again.served, {}), project.why()
    else:
        assert changed.misses
        assert note in project.why()
        assert any(has_words(text, note) for text in project.differences()), project.why()


@pytest.mark.table
@pytest.mark.parametrize("name", DECLINED)
def test_program_that_cannot_be_checked_is_traced_each_time_and_says_why(project, name):
    note, source = DECLINED[name]
    if only_answers_are_compared(project, name, source):
        return
    project.write(source).run()
    changed = project.write(source, version=1).run(VERSION=1)
    assert "direct_hits" not in changed.served
    assert changed.misses == {"unsupported": 1}
    assert note in project.why().partition("it was not stored: ")[2]


def test_every_tracker_class_of_this_torch_is_listed():
    import torch._dynamo.variables as package
    from torch._dynamo.variables.base import VariableTrackerMeta

    from preheat.record.account import trackers

    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    assert len(VariableTrackerMeta.all_subclasses) > 100
    assert [kind.__name__ for kind in VariableTrackerMeta.all_subclasses if not trackers.is_listed(kind)] == []


# Each function is of another kind. VERSION changes what the first six compute, and nothing that the last two read.
KINDS = """
    import argparse, collections, copy, enum, keyword
    from torch.utils import _pytree as pytree
    DEFAULT = argparse.Namespace(step=1)
    class Preset(enum.Enum):
        SMALL = {"step": 1 + VERSION}
    @dataclasses.dataclass
    class Batch: step: int
    if VERSION: pytree.register_dataclass(Batch)
    KINDS, TABLE = {"a", "b", "c", "d", "e"}, {"step": 1} | ({"other": 2} if VERSION else {})
    def aliased(x, config): return x + DEFAULT.step * config.step
    def ordered(x, steps): return x + next(iter(steps.values()))
    def copied(x, config): return x + len(vars(copy.copy(config)))
    def by_name(x): return x + Preset["SMALL"].value["step"]
    def as_tree(x, batch): return x + (1 if pytree.tree_is_leaf(batch) else 2)
    def hooked(x, layer): return layer(x) + 1
    def searched(x, kind): return x + (1 if kind in KINDS and not keyword.iskeyword(kind) else 2)
    def looked_up(x): return x + TABLE["step"]
    def run(compile):
        x, steps = data(4), collections.OrderedDict(first=1, second=2)
        if VERSION: steps.move_to_end("first")
        results = [
            compile(aliased)(x, argparse.Namespace(step=2) if VERSION else DEFAULT),
            compile(ordered)(x, steps),
            compile(copied)(x, argparse.Namespace(**dict.fromkeys("ab"[: 1 + VERSION]))),
            compile(by_name)(x),
            compile(as_tree)(x, Batch(0)),
            compile(searched)(x, "c"),
            compile(looked_up)(x),
        ]
        hook = VERSION and nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: output + 1)
        results.append(compile(hooked)(x, nn.Identity()))
        if hook: hook.remove()
        return results
"""


def test_checks_hold_in_a_process_that_never_imports_dynamo(project):
    assert project.write(KINDS).cli("run", "app.py", PYTHONHASHSEED=1).served.keys() <= {"compiles", "graph_hits"}
    program = project.folder / "app.py"
    source = program.read_text()
    program.write_text(source + 'assert "torch._dynamo" not in sys.modules\n')
    warm = project.cli("run", "app.py", compiler=False, PYTHONHASHSEED=2)
    assert (warm.served, warm.misses) == ({"direct_hits": 8}, {}), project.why()
    program.write_text(source)
    changed = project.cli("run", "app.py", on_miss="eager", VERSION=1, PYTHONHASHSEED=3)
    assert (changed.served["direct_hits"], changed.served["eager_fallbacks"]) == (2, 6), project.why()


def test_set_of_strings_that_is_iterated_hits_only_in_the_same_order(project):
    project.write("""
        NAMES = frozenset("abcdefghijkl")
        def f(x): return x + 1, [name for name in NAMES]
        def run(compile): return compile(f)(data(4))
    """)
    project.cli("run", "app.py", PYTHONHASHSEED=1)
    assert project.cli("run", "app.py", compiler=False, PYTHONHASHSEED=1).served == {"direct_hits": 1}
    assert project.cli("run", "app.py", compiler=False, PYTHONHASHSEED=2).served == {"graph_hits": 1}
    assert "NAMES is in another order" in project.why()


def test_what_the_code_asks_of_a_tensor_is_checked_on_every_call(project):
    project.write("""
        def f(x): return x.detach() + (1 if x.is_leaf else 2)
        def run(compile):
            g, x = compile(f), data(4).requires_grad_()
            return [g(x), g(x * 1)] if VERSION else g(x)
    """).run()
    assert project.run(VERSION=1).served == {"direct_hits": 1, "compiles": 1}


@pytest.mark.skipif("2.14" <= torch.__version__ < "2.16", reason="Dynamo gives up on vars() of such an object")
def test_watching_a_trace_leaves_the_debugger_and_keeps_no_input_alive(project):
    run = project.write("""
        import gc, weakref
        class Settings:
            def __getattribute__(self, name): return object.__getattribute__(self, name)
        def f(x, settings): return x + len(vars(settings))
        def debugger(frame, event, argument): pass
        x = data(4)
        gc.disable()
        sys.settrace(debugger)
        torch.compile(f)(x, Settings())
        assert sys.gettrace() is debugger
        alive = weakref.ref(x)
        del x
        print("FREED" if alive() is None else "KEPT")
    """).run()
    assert run.served == {"compiles": 1}
    assert "not stored" not in project.why()
    if "KEPT" in run.stdout and "KEPT" in project.run(disable=1).stdout:
        pytest.skip("plain torch.compile keeps the input until a garbage collection in these versions")
    assert "FREED" in run.stdout


def test_deleting_an_attribute_that_a_module_has_gained(project):
    source = """
import types
state = sys.modules["state"] = types.ModuleType("state")
def f(x):
    try: del state.cache
    except AttributeError: pass
    return x + 1
def run(compile):
    if VERSION: state.cache = 1
    return compile(f)(data(4)), hasattr(state, "cache")
"""
    project.write(source).run()
    assert "direct_hits" not in project.run(VERSION=1).served


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="Dynamo itself writes 0x... in place of the address")
def test_text_that_holds_an_address_is_not_stored(project):
    project.write("""
        class Part: pass
        part = Part()
        def f(x): return x + 1, str(part)[-8:]
        def run(compile): return compile(f)(data(4))
    """).run()
    assert project.run().misses == {"unsupported": 1}
    assert "text that holds its address" in project.why()


def test_text_of_a_standard_container_follows_its_contents(project):
    project.write("""
        import collections
        def f(x, options): return x + 1, str(options)
        def run(compile): return compile(f)(data(4), collections.ChainMap({"a": 1 + VERSION}, {"b": 2}))
    """).run()
    assert project.run(compiler=False).served == {"direct_hits": 1}
    # Whether this is a hit depends on the version of torch. The run compares the text with eager's.
    assert project.run(VERSION=1).served


def test_replayed_lookup_by_id_sees_a_key_that_is_added_later(project):
    project.write("""
        class Part: pass
        part, memo = Part(), {}
        def run(compile):
            fast = compile(lambda x: x + (1 if id(part) in memo else 2))
            memo.clear()
            first = fast(data(4))
            if VERSION: memo[id(part)] = True
            return first, fast(data(4))
    """).run()
    assert project.run(VERSION=1, on_miss="eager").served == {"direct_hits": 1, "eager_fallbacks": 1}
