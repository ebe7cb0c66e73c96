"""One process writes a call, a second compiles it, and a third, which is the program again, looks the entry up."""

import signal

# A program defines f and args, and `expected` if calling f would reach a compiled function.
WRITE_OR_CALL = """
from preheat.runtime.background import frame_call, handover
if "write" in sys.argv:
    open("call", "wb").write(handover.write(frame_call.FrameCall(f, args, {}, True, {})))
else:
    same(torch.compile(f)(*args), globals().get("expected", f)(*args))
"""

WORKER = """
import os, sys, preheat
from preheat.compat import evaluator
from preheat.runtime.background import handover
from preheat.runtime.serve import arrival, policies, region
class Worker(region.Region):
    def serve(self, arrival):
        super().serve(arrival)
        preheat.flush()
        os._exit(0)
with handover.read(open("call", "rb").read()) as call:
    evaluator.eval_frame.set_eval_frame(Worker(arrival.CompileOptions(call.options), policies.Compile))
    call.function(*call.args, **call.kwargs)
"""


def hand_over(project, source, worker=WORKER, check=True):
    program, *others = source.split("\n--- ", 1)
    project.write("\n--- ".join([program + WRITE_OR_CALL, *others]))
    (project.folder / "worker.py").write_text(worker)
    project.run("app.py", "write", dynamo=False)
    return project.run("worker.py", check=check)


def served(project):
    return project.run(on_miss="eager", dynamo=False, compiler=False).served


SERVICE = """
import enum, socket, threading, helpers
class Act(str, enum.Enum):
    SINE = "sine"
@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int = 64
    act: Act = Act.SINE
class Model(helpers.Base, label="model"):
    def __init__(self, config):
        super().__init__()
        self.config, self.lock, self.socket = config, threading.Lock(), socket.socket()
        self.weight = self.tied = nn.Parameter(data(256, 256))
        self.register_buffer("part", data(257, 257)[1:, 1:])
        self.inner = torch.compile(lambda x: x + 1)
    def step(self, x):
        y = getattr(helpers, self.config.act.value)(super().step(x)) * self.weight
        return self.inner(y) + self.tied * self.config.width + self.part
def scaled(model, scale): return lambda x: model(x) * scale
f, args = scaled(model := Model(Config()), 3), [data(256, 256).requires_grad_() * 2]
def expected(x): return ((x - 1).sin() * model.weight + 1 + model.weight * 64 + model.part) * 3
--- helpers.py
import abc
open("log", "a").write("imported ")
class Base(nn.Module, abc.ABC):
    def __init_subclass__(cls, label): open("log", "a").write("derived ")
    def forward(self, x): return self.step(x)
    @abc.abstractmethod
    def step(self, x): return x - 1
def sine(x): return x.sin()
"""


def test_own_model_hits_and_none_of_the_program_runs_in_the_worker(project):
    hand_over(project, SERVICE)
    assert (project.folder / "log").read_text() == "imported derived "
    assert (project.folder / "call").stat().st_size < 256 * 256 * 4
    assert served(project) == {"direct_hits": 1}


def test_library_is_imported_and_gets_what_the_program_changed_in_it_and_in_torch(project):
    (project.folder / "site-packages").mkdir()
    source = """
sys.path.append("site-packages")
import layers
layers.SCALES["wide"], layers.shift, nn.Tanh.forward = 5, lambda x: x + 2, lambda self, x: x * 3
torch.set_float32_matmul_precision("high")
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
torch.backends.cuda.enable_flash_sdp(False)
torch.compiler.config.dynamic_sources = "L['x']"
f, args = layers.Layer.forward, [layers.Layer(), data(4)]
--- site-packages/layers.py
open("log", "a").write("imported ")
SCALES = {}
def shift(x): return x
class Layer(nn.Tanh):
    @torch.no_grad()
    def part(self, x): return shift(x) * SCALES.get("wide", 1)
    def forward(self, x): return super().forward(self.part(x))
"""
    hand_over(project, source)
    assert (project.folder / "log").read_text() == "imported imported "
    assert served(project) == {"direct_hits": 1}


def test_custom_operator_is_defined_again(project):
    source = """
@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor: return x ** 3
cube.register_fake(lambda x: torch.empty_like(x))
f, args = lambda x: torch.ops.tests.cube(x), [data(4)]
"""
    hand_over(project, source)
    assert served(project) == {"direct_hits": 1}


def test_entry_that_saw_a_placeholder_does_not_fit_the_program(project):
    source = """
import socket
def f(x, connection): return x + hasattr(connection, "send")
args = [data(4), socket.socket()]
"""
    hand_over(project, source)
    assert served(project) == {"eager_fallbacks": 1}
    assert "Placeholder" in project.why()


def test_tensors_keep_their_traits_and_reading_a_large_one_ends_the_worker(project):
    traits = """
def traits(tensors): return [
    (type(it), it.shape, it.stride(), it.storage_offset(), it.dtype, it.requires_grad, it.is_leaf, it._is_view(),
     it.is_inference(), it.is_conj(), vars(it), it.data_ptr() % 64, it.is_leaf and it.grad is not None,
     [it.untyped_storage() is other.untyped_storage() for other in tensors]) for it in tensors]
"""
    source = """
f, weight = lambda *args: None, nn.Parameter(data(64, 64))
weight.grad, weight.note = data(64, 64), "kept"
with torch.inference_mode(): inferred = data(4)
args = [weight, weight.t()[1:], weight.detach()[3], weight * 2, inferred, data(4).cfloat().conj(), torch.tensor(7)]
open("traits", "w").write(str(traits(args)))
"""
    worker = """
from preheat.runtime.background import handover
with handover.read(open("call", "rb").read()) as call:
    assert str(traits(call.args)) == open("traits").read(), traits(call.args)
    print(call.args[-1].item(), flush=True)
    call.args[0][0, 0].item()
"""
    run = hand_over(project, traits + source, traits + worker, check=False)
    assert (run.stdout, run.status) == ("7\n", -signal.SIGSEGV), run.stderr


def test_copy_of_an_object_is_never_finalised(project):
    source = """
class Temporary:
    def __del__(self): print("finalised")
f, args = lambda held: None, [Temporary()]
"""
    worker = """
import gc
from preheat.runtime.background import handover
with handover.read(open("call", "rb").read()) as call: print(type(call.args.pop()).__name__)
gc.collect()
"""
    assert hand_over(project, source, worker).stdout == "Temporary\n"


def test_state_that_cannot_be_restored_is_named(project):
    source = """
torch.autograd.forward_ad.enter_dual_level()
f, args = lambda x: x + 1, [data(4)]
"""
    run = hand_over(project, source, check=False)
    assert "NotReplayable: a worker cannot be given this process's state: the level of forward-mode" in run.stderr


def test_module_of_the_program_is_not_run_for_an_import_inside_the_frame(project):
    source = """
def f(x):
    import late
    return x + 1
args = [data(4)]
--- late.py
open("log", "w")
"""
    assert "it imports late as it runs" in hand_over(project, source, check=False).stderr
    assert not (project.folder / "log").exists()
