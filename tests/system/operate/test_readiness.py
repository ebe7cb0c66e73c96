"""`preheat.ready`, in a program that compiles once."""

PROGRAM = """
import threading, warnings
def f(x): return x + 1
def broken(x): raise KeyError("the program's own")
seen, unseen = data(4), data(4).double()
assert preheat.ready(torch.compile(f), seen)

model = torch.compile(f)
for on_miss in ("eager", "error"):
    preheat.configure(on_miss=on_miss)
    assert [preheat.ready(model, it) for it in (unseen, seen, unseen)] == [False, True, False]
    assert not preheat.ready(lambda: (model(unseen), model(x=seen)))

def beside_a_miss():
    (other := threading.Thread(target=model, args=[unseen])).start()
    other.join()
    model(seen)
preheat.configure(on_miss="eager")
eager_calls = preheat.stats().eager_calls
assert preheat.ready(beside_a_miss) and preheat.stats().eager_calls == eager_calls + 1

try:
    preheat.ready(broken, seen)
except KeyError:
    preheat.configure(strict=False)
    assert preheat.ready(f, seen)
"""


def test_ready_judges_its_own_call_alone(project):
    run = project.write(PROGRAM).run()
    assert run.report["compiles"] == 1
    assert run.warnings == ["ready() called nothing that preheat serves, so it says nothing about compiled code"]
