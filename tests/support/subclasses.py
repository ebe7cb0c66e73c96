"""The source of a small tensor subclass that wraps another tensor."""

SCALED = """
from torch.utils._pytree import tree_map_only
from torch.utils._python_dispatch import return_and_correct_aliasing
OFFSETS = {"sin": 0}
def dense(it): return it.inner * it.scale + OFFSETS["sin"]
class Scaled(torch.Tensor):
    gain = 1
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=torch.float32)
    def __init__(self, inner, scale): self.inner, self.scale = inner, scale
    def __repr__(self): return "Scaled"
    def __tensor_flatten__(self): return ["inner"], {"scale": self.scale}
    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride): return Scaled(parts["inner"], context["scale"])
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return return_and_correct_aliasing(op, args, kwargs, Scaled(args[0].inner.detach(), args[0].scale))
        result = op(*tree_map_only(Scaled, dense, args), **(kwargs or {})) * cls.gain
        return Scaled(result, 1) if op is torch.ops.aten.neg.default else result
def plain(it): return (it.inner, it.scale) if isinstance(it, Scaled) else it
"""
