"""`regions="auto"`: each kind of repeated block is compiled once."""

import pytest

STACK = """
from preheat.record.regions import joined
compiled_pieces, compile_piece = [], joined._Joiner._compile
joined._Joiner._compile = lambda self, piece, *rest: (compiled_pieces.append(piece), compile_piece(self, piece, *rest))
class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.scale, self.weight = index, 2.0, nn.Parameter(data(8, 8, seed=index) / 4)
    def mix(self, x): return (x @ self.weight * self.scale).sin().neg().cos().abs().tanh().sigmoid() + x
    def forward(self, x, *rest): return BLOCK(self, x, *rest)
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(4)))
    def through(self, x, *rest):
        for block in self.blocks: x = block(x, *rest)
        return x
    def forward(self, *args): return STACK(self, *args)
def BLOCK(self, x): return self.mix(x)
def STACK(self, x): return self.through(x + 1).sum(-1)
def use(model, fast):
    with torch.no_grad(): return fast(data(3, 8))
"""
RUN = """
def run(compile):
    model = Stack()
    keys = list(model.state_dict())
    results = use(model, compile(model, **globals().get("OPTIONS", {})))
    assert list(model.state_dict()) == keys and all(type(block) is Block for block in model.blocks)
    print("PIECES", len(compiled_pieces))
    return results
"""
TRAIN = """
def use(model, fast):
    (result := fast(data(3, 8))).sum().backward()
    return result, [each.grad for each in model.parameters()]
"""

# A program, and how many pieces are compiled for it. With none, the graph is compiled whole.
PROGRAMS = {
    # The first block's input needs no gradient.
    "training": (TRAIN, 3),
    "cache_with_a_length_for_each_layer": (
        """
def BLOCK(self, x, cache):
    cache[self.index] = torch.cat([cache[self.index], x])
    return self.mix(x) + cache[self.index].sum(0)
def STACK(self, x, cache): return self.through(x, cache)
OPTIONS = {"dynamic": True}
def use(model, fast):
    cache = [data(9 + n, 8) for n in range(4)]
    with torch.no_grad(): return [fast(data(3, 8), cache) for _ in range(2)], cache
""",
        1,
    ),
    "cache_that_is_written_in_place": (
        """
def BLOCK(self, x, cache): return self.mix(x) + cache[self.index].add_(x)
def STACK(self, x, cache): return self.through(x, cache)
def use(model, fast):
    with torch.no_grad(): return fast(data(3, 8), cache := [data(3, 8, seed=n) for n in range(4)]), cache
""",
        1,
    ),
    "one_block_that_differs": ("def BLOCK(self, x): return self.mix(x) * (3 if self.index == 3 else 2)", 3),
    "hook_on_one_block": (
        """
def use(model, fast):
    seen = []
    model.blocks[3].register_forward_hook(lambda block, args, result: seen.append(result * 2))
    with torch.no_grad(): return fast(data(3, 8)), seen
""",
        3,
    ),
    "views_with_gaps_and_repeats": (
        """
def BLOCK(self, x, gaps, repeats): return self.mix(x) + gaps + repeats
def STACK(self, x): return self.through(x, torch.cat([x, -x], 1)[:, ::2], x.sum(0).expand(3, 8))
""",
        2,
    ),
    "modes_around_the_blocks": (
        """
def BLOCK(self, x): return self.mix(x), (x @ self.weight).dtype
def STACK(self, x):
    with torch.no_grad(), torch.autocast("cpu"):
        for block in self.blocks: x, _ = block(x * 0)
        y = torch.eye(8) @ torch.eye(8)
    return (x * 0).float() @ self.blocks[0].weight, y
def use(model, fast): return fast(data(3, 8)), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
""",
        4,
    ),
    "input_that_the_block_before_has_saved_is_changed": (
        f"def BLOCK(self, x): return self.mix(x.add_(1)) * 1\n{TRAIN}",
        None,
    ),
    "teacher_that_gets_no_gradient": (
        f"def STACK(self, x): return (self.through(x).detach() * self.blocks[0].weight[0]).sum()\n{TRAIN}",
        0,
    ),
    "result_that_is_detached_in_the_next_piece": (
        f"""
def BLOCK(self, x): return (y := self.mix(x)), (y * 0).sqrt()
def STACK(self, x):
    x = x * self.blocks[0].weight[0]
    for block in self.blocks: x, spare = block(x)
    return x + spare.detach()
{TRAIN}""",
        0,
    ),
    "view_that_is_first_used_without_gradients": (
        f"""
def STACK(self, x):
    gate = (x @ self.blocks[0].weight.repeat(1, 2))[:, ::2]
    y = self.through(x * self.blocks[0].weight[0])
    with torch.no_grad(): top = gate.abs().max()
    return y * gate / top
{TRAIN}""",
        3,
    ),
    "copy_of_an_input_that_a_later_piece_changes": (
        """
def STACK(self, x, state):
    old = torch.zeros_like(state) + state
    y = self.through(x)
    return y + state.add_(1) * old
def use(model, fast):
    with torch.no_grad(): return fast(data(3, 8), state := data(3, 8, seed=1)), state
""",
        3,
    ),
    "copy_of_a_view_of_an_input_that_a_later_piece_changes": (
        """
def STACK(self, x, state):
    row = state[0]
    y = self.through(x)
    old = torch.zeros_like(row) + row
    y = self.through(y)
    state.add_(1)
    return y + old
def use(model, fast):
    with torch.no_grad(): return fast(data(3, 8), state := data(2, 8, seed=1)), state
""",
        4,
    ),
    "copy_that_the_caller_changes": (
        """
def STACK(self, x): return torch.zeros_like(y := self.through(x)) + y
def use(model, fast):
    fast(x := data(3, 8).requires_grad_()).add_(1).sum().backward()
    return x.grad
""",
        2,
    ),
    "gradients_that_are_turned_on_inside": (
        """
def STACK(self, x):
    with torch.enable_grad(): return self.through(x).view(24)
def use(model, fast):
    x = data(3, 8).requires_grad_()
    with torch.no_grad(): result = fast(x)
    result.sum().backward()
    return x.grad
""",
        0,
    ),
    "gradient_that_is_taken_inside": (
        """
if hasattr(torch._dynamo.config, "trace_autograd_ops"): torch._dynamo.config.trace_autograd_ops = True
def STACK(self, x):
    energy = (self.through(x) + x * x).sum()
    return energy + torch.autograd.grad(energy, x, create_graph=True)[0].square().sum()
def use(model, fast): return fast(data(3, 8).requires_grad_())
""",
        0,
    ),
    "conjugate_gradient": (
        f"""
def STACK(self, x):
    pair, y = torch.complex(x, x * self.blocks[0].weight[0]), self.through(x)
    return (pair.conj() * y).imag
{TRAIN}""",
        0,
    ),
    "custom_backward_that_gives_none": (
        """
class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale): return x * scale
    @staticmethod
    def backward(ctx, gradient): return gradient, None
def STACK(self, x, extra):
    scale = (extra * 0).sqrt()
    return Stop.apply(self.through(x), scale)
def use(model, fast):
    fast(x := data(3, 8).requires_grad_(), extra := data(8).requires_grad_()).sum().backward()
    return x.grad, extra.grad
""",
        None,
    ),
    "as_strided_in_a_subgraph": (
        """
from torch.utils.checkpoint import checkpoint
def STACK(self, x):
    rest, y = x[1:], self.through(x)
    return y + checkpoint(lambda it: it.as_strided((8,), (1,), 8) * 2, rest, use_reentrant=False)
""",
        0,
    ),
    "layout_that_changes_after_the_blocks": ("def STACK(self, x): return self.through(x[None]).squeeze_(0) * 2", 0),
    "no_repeated_blocks": ("def STACK(self, x): return self.blocks[0](x)", 0),
}


@pytest.mark.table
@pytest.mark.parametrize("name", PROGRAMS)
def test_regions_give_eager_s_answers_and_hit_on_a_restart(project, name):
    source, pieces = PROGRAMS[name]
    cold = project.write(STACK + source + RUN).run(regions="auto")
    assert cold.served == {"compiles": 1} and (pieces is None or f"PIECES {pieces}\n" in cold.stdout), cold.stdout
    warm = project.run(regions="auto", compiler=False)
    assert (warm.served, warm.report["traced"]) == ({"direct_hits": 1}, 0), project.why()
    assert any(b"regions" in file.read_bytes() for file in project.files("graphs")) == bool(pieces)


def test_what_one_layer_s_length_was_compiled_for_is_required_of_the_others(project):
    project.write(f"""{STACK}
def BLOCK(self, x, rows): return self.mix(x) + rows[self.index][:12].flip(0)[0]
def STACK(self, x, rows): return self.through(x, rows)
OPTIONS = {{"dynamic": True}}
def use(model, fast):
    lengths = ([20, 21, 22, 23], [20, 21, 5, 23], [4, 5, 6, 30])
    with torch.no_grad(): return [fast(data(3, 8), [data(n, 8) for n in each]) for each in lengths]
{RUN}""").run(regions="auto")
    assert list(project.run(regions="auto", compiler=False).served) == ["direct_hits"]


def test_argument_overrides_the_setting_and_a_long_whole_compile_is_told_of_regions_once(project):
    run = project.write(f"""{STACK}
from preheat.record.regions import choice
choice.LONG_SECONDS = 0
with torch.no_grad():
    fast = preheat.compile(Stack(), regions="off", dynamic=False)
    fast(data(3, 8)), fast(data(2, 8))
assert not compiled_pieces
try: preheat.compile(Stack(), regions="layers")
except preheat.PreheatError as error: print(error)
""").run(regions="auto")
    assert run.stderr.count('regions="auto"') == 1 and "expected one of off, auto" in run.stdout
