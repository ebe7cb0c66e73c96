"""Small programs for a GPU. Each is given `compile` and a device, and returns a step whose results are compared."""

import copy
import enum
import os

import torch
import torch.nn.functional as F
from torch import nn


def data(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def softmax(compile, device):
    f, x = compile(lambda x: F.gelu(x).tanh().softmax(-1)), data(16, 96).to(device)
    return lambda: f(x)


def dynamic(compile, device):
    f = compile(lambda x: (x + 1).mean(1), dynamic=True)
    inputs = [data(rows, 40).to(device) for rows in (5, 300)]
    return lambda: [f(x) for x in inputs]


def misaligned(compile, device):
    f = compile(lambda x, y: (y.add_(x), x * 3)[1])
    x, y = data(1025).to(device), data(1025, seed=1).to(device)
    return lambda: [f(x[:-1], y.clone()[:-1]), f(x[1:], (changed := y.clone())[1:]), changed]


def devices_passed_on(compile, device):
    def f(x):
        steps = torch.tensor([0.5 * i for i in range(11)], device=x.device)
        order = torch.ones(11, device="cuda" if x.device.type == "cuda" else "cpu")
        return x + steps.to(x.device) + order + (x.device == steps.device), torch.empty(3, device=x.device).shape

    f, x = compile(f), data(11).to(device)
    return lambda: f(x)[0]


def _training(model, x, compile, device, **options):
    model, x = copy.deepcopy(model).to(device), x.to(device)
    f = compile(model, **options)

    def step():
        model.zero_grad()
        (loss := f(x).square().mean()).backward()
        return [each.detach().clone() for each in (loss, *(it.grad for it in model.parameters()))]

    return step


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 32), nn.Linear(32, 8, bias=False)

    def forward(self, tokens):
        return self.out(self.embed(tokens).sin())


def training(compile, device):
    return _training(Classifier(), torch.arange(48) % 20, compile, device)


def convolution(compile, device):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).requires_grad_(False).to(device),
        data(2, 3, 8, 8).to(device),
    )
    f = compile(lambda x: model(x))
    return lambda: f(x)


def descent(compile, device):
    f, x = compile(lambda x: x.cos(), options={"coordinate_descent_tuning": True}), data(200).to(device)
    return lambda: f(x)


def graph(compile, device):
    f, x = compile(lambda x: (x @ x).relu() + 1, mode="reduce-overhead"), data(32, 32).to(device)
    return lambda: f(x.add_(1)).clone()


def graph_autotuned(compile, device):
    f, x = compile(lambda x: x.exp() - 1, mode="max-autotune"), data(200).to(device)
    return lambda: f(x.mul_(0.5)).clone()


def graph_training(compile, device):
    return _training(Classifier(), torch.arange(48) % 20, compile, device, mode="reduce-overhead")


def graph_decoding(compile, device):
    """The first graph's output must outlive the break, and the last call's output is still held in the next."""

    def decode(x, cache, position):
        cache.index_copy_(0, position, x * 2)
        hidden = cache.sum(0, keepdim=True)
        torch._dynamo.graph_break()
        return hidden.tanh()

    cache, x = torch.zeros(8, 16, device=device), data(1, 16).to(device)
    torch._dynamo.mark_static_address(cache)
    f, positions, held = compile(decode, mode="reduce-overhead"), iter(range(8)), []

    def step():
        held[:] = [f(x, cache, torch.tensor([next(positions)]).to(device))]
        return held[0].clone(), cache.clone()

    return step


def dynamic_launcher(compile, device):
    """Triton's own launcher needs modules that are built with a C compiler."""
    f = compile(lambda x: x.sin() * 2, options={"use_static_cuda_launcher": False})
    x = data(2000).to(device)
    return lambda: f(x)


def optimizer(compile, device):
    weight = nn.Parameter(data(64).to(device))
    weight.grad = data(64, seed=1).to(device)
    adam = torch.optim.Adam([weight], lr=0.1)
    f = compile(lambda: adam.step())
    return lambda: (f(), weight.detach().clone())[1]


def _edited(name):
    return name in os.environ.get("EDIT", "").split()


def weight_in_flat_buffer(compile, device):
    flat = data(1028).to(device)
    weight = nn.Parameter(flat[1:1025] if _edited("offset") else flat[:1024], requires_grad=False)
    return compile(lambda: weight * 3)


def buffer_across_break(compile, device):
    """A trace marks the buffer as static, and a hit does not."""
    layer = nn.Module()
    layer.register_buffer("scale", data(16).to(device))

    def f(x):
        scale = layer.scale
        x = x * scale
        torch._dynamo.graph_break()
        return x * scale

    f, x = compile(f), data(16).to(device)
    return lambda: f(x)


def _holding_outputs(f, x):
    """Returns a step that reads the outputs of earlier calls, which a CUDA graph would have overwritten."""
    outputs = []
    return lambda: (outputs.append(f(x)), [each.clone() for each in outputs])[1]


def graph_of_marked_input(compile, device):
    f, x = compile(lambda x: x.add_(1) * 2, mode="reduce-overhead"), data(16).to(device)
    if _edited("unmarked"):
        return _holding_outputs(f, x)
    torch._dynamo.mark_static_address(x)
    return lambda: f(x).clone()


def graph_without_allocator(compile, device):
    """It switches the allocator off for the rest of the process."""
    f, x = compile(lambda x: x * 2, mode="reduce-overhead"), data(16).to(device)
    if _edited("uncached") and hasattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled"):
        torch.cuda.memory.caching_allocator_enable(False)
    return lambda: f(x).clone()


def after_attention(compile, device):
    """On some GPUs, the trace of the first function changes torch's order of attention back ends."""
    attend = compile(lambda x: F.scaled_dot_product_attention(x, x, x).shape[-1] * x)
    f, x = compile(lambda x: x + 1), data(1, 2, 8, 8).to(device)
    return lambda: f(attend(x))


def _own_kernel(name, compile, device):
    import own_kernels

    x = data(100).to(device)
    if device == "cpu":
        return lambda: own_kernels.expected(x)
    f = compile(getattr(own_kernels, name))
    return lambda: f(x)


def own_kernel(compile, device):
    return _own_kernel("plain", compile, device)


def own_kernel_autotuned(compile, device):
    return _own_kernel("autotuned", compile, device)


def own_kernel_in_operator(compile, device):
    return _own_kernel("in_operator", compile, device)


def _by_index(f, compile, device):
    """Returns a step that compares with eager on the same GPU, since the CPU has no index."""
    x = data(11).to(device)
    if device == "cpu":
        return lambda: torch.tensor(True)
    compiled = compile(f)

    def step():
        (got, got_note), (expected, expected_note) = compiled(x), f(x)
        is_same = got.device == expected.device and torch.equal(got.cpu(), expected.cpu())
        return torch.tensor(is_same and got_note == expected_note)

    return step


FIRST = torch.device("cuda", 0)
BY_DEVICE = {torch.device("cuda", 0): 1, torch.device("cuda", 1): 2}
Role = enum.Enum("Role", {"MAIN": torch.device("cuda", 0), "SPARE": torch.device("cuda", 1)})
ABOUT_INDICES = {
    "reads_index": lambda x: (x + 1, x.device.index),
    "asks_get_device": lambda x: (x + 1, x.get_device()),
    "asks_current_device": lambda x: (x + 1, torch.cuda.current_device()),
    "compares_with_literal": lambda x: (x + 1, x.device == torch.device("cuda:0")),
    "compares_with_global": lambda x: (x + 1, x.device == FIRST),
    "compares_text": lambda x: (x + 1, str(x.device).endswith("0")),
    "formats_device": lambda x: (x + 1, f"{x.device}"),
    "looks_device_up": lambda x: (x + 1, BY_DEVICE[x.device]),
    "looks_enum_up": lambda x: (x + 1, Role(x.device).name),
    "uses_descriptor": lambda x: (x + 1, torch.device.index.__get__(x.device)),
    "returns_device": lambda x: (x + 1, x.device),
    "moves_to_text": lambda x: ((x + 1).to("cuda:0"), None),
    "moves_to_number": lambda x: ((x + 1).to(0), None),
    "moves_to_global": lambda x: ((x + 1).to(FIRST), None),
}


def named(name):
    if name in ABOUT_INDICES:
        return lambda compile, device: _by_index(ABOUT_INDICES[name], compile, device)
    return globals()[name]
