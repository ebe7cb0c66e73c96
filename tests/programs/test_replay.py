import json
import re

import pytest
import torch
from support import cases

PROGRAMS = cases("replayed.txt")

# These import Dynamo themselves, or use a part of torch that does.
USE_DYNAMO = {
    "attribute_set_around_a_higher_order_operator",
    *("activation_checkpointing", "break_inside_a_module", "custom_operator", "disabled_helpers"),
    *("lazy_module", "marked_dynamic", "momentum_step", "optimizer_step"),
}
# For these it is preheat that imports it, which it should not.
IMPORTED_FOR = {"compiled_while_running": "a guard's path leads through torch._dynamo.decorators"}
if torch.__version__ >= "2.15":
    IMPORTED_FOR["sum_of_tensors"] = "a guard's path leads through Dynamo's own copy of the module operator"
# In these versions plain torch.compile answers differently from eager itself.
WRONG_IN = {"random_numbers": ("2.14.", "it multiplies by garbage in place of random.random()")}

# Prints what a comparison with eager within a tolerance does not see.
DETAILS = """
def tensors(result):
    leaves = torch.utils._pytree.tree_leaves(result)
    return [it for it in leaves if isinstance(it, torch.Tensor) and it.layout is torch.strided]
def strides(result): return [[step for n, step in zip(it.shape, it.stride()) if n > 1] for it in tensors(result)]
print("DETAILS", json.dumps({
    "values": [repr(it.tolist()) for it in tensors(got)],
    "strides": strides(got),
    "eager_strides": strides(eager),
    "imported": sorted({"torch._dynamo", "torch._inductor"} & set(sys.modules)),
}))
"""


def details(run):
    return json.loads(re.search(r"^DETAILS (.*)", run.stdout, flags=re.M)[1])


@pytest.mark.table
@pytest.mark.parametrize("name", PROGRAMS)
def test_second_run_needs_no_tracing_and_no_compiler(project, name):
    release, fault = WRONG_IN.get(name, (None, ""))
    if release and torch.__version__.startswith(release):
        pytest.skip(f"this version of torch.compile is wrong here itself: {fault}")
    program = project.write(PROGRAMS[name][1]).folder / "app.py"
    program.write_text(program.read_text() + DETAILS)
    cold = project.run()
    assert "not stored" not in project.why()
    compiled = details(cold)
    assert compiled["strides"] == compiled["eager_strides"]

    def replay(dynamo):
        warm = project.run(compiler=False, dynamo=dynamo)
        assert (warm.misses, warm.report["traced"]) == ({}, 0), project.why()
        assert warm.served == {"direct_hits": sum(cold.served.values())}
        replayed = details(warm)
        assert (replayed["values"], replayed["strides"]) == (compiled["values"], compiled["strides"])
        return replayed["imported"]

    replay(dynamo=True)
    if name == "compiled_inside_compiled":
        pytest.xfail("without Dynamo a compiled module has another class than the trace saw, which is a miss")
    imported = replay(dynamo=False)
    if imported and name in IMPORTED_FOR:
        pytest.xfail(f"the warm start imports Dynamo, because {IMPORTED_FOR[name]}")
    assert not imported or name in USE_DYNAMO


def test_operator_that_returns_another_dtype_than_its_fake_fails_alike_when_replayed(project):
    project.write("""
        @torch.library.custom_op("tests::widen", mutates_args=())
        def widen(x: torch.Tensor) -> torch.Tensor: return x.double() if VERSION else x.clone()
        widen.register_fake(lambda x: torch.empty_like(x))
        try: torch.compile(lambda x: widen(x))(data(4))
        except RuntimeError as error: print("RAISED", error)
    """)
    assert "RAISED" not in project.run().stdout
    warm, fresh = project.run(VERSION=1, compiler=False), project.run(VERSION=1, dir=project.root / "empty")
    assert (warm.served, fresh.served) == ({"direct_hits": 1}, {"compiles": 1})
    assert ("RAISED" in warm.stdout) == ("RAISED" in fresh.stdout)
