"""A fork cannot use CUDA, so each of these frames is handed to a new Python."""

import json

from support import finish

PROGRAM = """
import dataclasses, json, os, sys, threading
sys.path.append(os.getcwd())
import programs, standin, torch, preheat
if "libcuda" in os.environ.get("LD_PRELOAD", ""):
    standin.install()
print("STARTED", file=open(sys.argv[1], "a"))
torch.cuda.set_device(device := f"cuda:{torch.cuda.device_count() - 1}")

class Served(torch.nn.Linear):
    lock = threading.Lock()
    def forward(self, x):
        y = super().forward(x).relu()
        print(end="")
        return y.softmax(-1)

def inference(compile, device):
    f, x = compile(Served(96, 8).to(device)), programs.data(16, 96).to(device)
    return torch.inference_mode()(lambda: [f(x)])

def made(program, compile, device):
    torch.manual_seed(0)
    return program(compile, device)

pairs = [
    (made(it, preheat.compile, device), made(it, lambda model: model, "cpu")) for it in (inference, programs.training)
]
rounds = []
for _ in range(3):
    for step, on_cpu in pairs:
        torch.testing.assert_close([it.cpu() for it in step()], on_cpu(), rtol=1e-3, atol=1e-3)
    rounds.append(dataclasses.asdict(preheat.stats()))
    assert preheat.wait(500)
print(json.dumps({"rounds": rounds, "imported": sorted({"triton", "torch._dynamo"} & sys.modules.keys())}))
"""


def test_calls_are_eager_at_first_and_direct_hits_once_workers_have_compiled(machine, tmp_path):
    (script := tmp_path / "app.py").write_text(PROGRAM)
    run = finish(machine.start(script, tmp_path / "log", store=tmp_path / "store", on_miss="background")).succeeded()
    report = json.loads(run.stdout)
    names = ("eager_calls", "compiled_calls", "direct_hits", "graph_hits", "compiles")
    counts = [tuple(each[name] for name in names) for each in report["rounds"]]
    # The code after the graph break is met in the second round, and has a worker of its own.
    assert counts == [(2, 0, 0, 0, 0), (3, 1, 2, 0, 0), (3, 3, 3, 0, 0)], machine.why(tmp_path / "store")
    assert report["imported"] == []
    assert (tmp_path / "log").read_text() == "STARTED\n"
