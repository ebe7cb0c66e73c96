"""Every place where preheat replaces a part of torch or Triton. A test holds that each exists in the installed version.

A patch is seen by every thread. Those that last for one compile are safe against other compiles, because Dynamo's
compile lock is held meanwhile. Importing this module imports no torch.
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    """One attribute of a module, or of a class in it."""

    # The module's names in the tested versions, the newest first, with | between them.
    module: str
    # The class's names in the tested versions, the newest first. Empty for an attribute of the module itself.
    classes: tuple[str, ...]
    name: str
    # True where torch has no such attribute, or sets it on each instance.
    is_added: bool = False
    # The first version of torch that has it. Earlier ones need no such patch.
    since: str = "0"
    # The first version that needs it no more.
    until: str = "999"

    @property
    def applies(self) -> bool:
        is_installed = importlib.util.find_spec(self.module.partition(".")[0]) is not None
        return is_installed and bool(self.since <= importlib.import_module("torch").__version__ < self.until)

    @property
    def owner(self) -> Any:
        for module in map(importlib.import_module, filter(importlib.util.find_spec, self.module.split("|"))):
            if (
                found := [getattr(module, name) for name in self.classes if hasattr(module, name)]
                if self.classes
                else [module]
            ):
                return found[0]
        raise AttributeError(f"this torch has no {self.module}:{'|'.join(self.classes)}")

    def install(self, value: Any) -> None:
        """Replaces the attribute for good."""
        setattr(self.owner, self.name, value)

    @contextlib.contextmanager
    def replaced(self, value: Any) -> Iterator[None]:
        """Replaces the attribute for the time of the block, whether its owner has it, inherits it or has none."""
        if not self.applies:
            yield
            return
        owner = self.owner
        original = vars(owner).get(self.name, _ABSENT)
        setattr(owner, self.name, value)
        try:
            yield
        finally:
            if original is _ABSENT:
                delattr(owner, self.name)
            else:
                setattr(owner, self.name, original)


def _at(place: str, is_added: bool = False, since: str = "0", until: str = "999") -> Patch:
    """Reads ``module:name`` or ``module:Class.name``. A class that has had several names is ``New|Old``."""
    module, _, path = place.partition(":")
    classes, _, name = path.rpartition(".")
    return Patch(module, tuple(filter(None, classes.split("|"))), name, is_added, since, until)


# For good, from install(): they send the program's calls to preheat.
COMPILE = _at("torch:compile")
SAVE_ARTIFACTS = _at("torch.compiler:save_cache_artifacts")
LOAD_ARTIFACTS = _at("torch.compiler:load_cache_artifacts")

# For good, from install(): it reports the compiles that go around preheat.
RUN_INDUCTOR = _at("torch._inductor.compile_fx:compile_fx")

# For good, from the first save or load: torch adds these as Dynamo and Inductor are imported, if they ever are.
ARTIFACT_LISTS = {
    kind: _at(f"torch.compiler._cache:CacheInfo.{kind}_artifacts", is_added=True)
    for kind in ("inductor", "autotune", "aot_autograd", "pgo", "precompile")
}

# For good, from the first trace: they note figures and graph breaks for a report, which may begin at any time.
CALL_BACK_END = _at("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
LOG_GRAPH_BREAK = _at("torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break")
CONVERT_FRAME = _at("torch._dynamo.convert_frame:_compile")

# For good, from the first compile: vector instruction sets are probed only as far as they are asked for.
VECTOR_SETS = _at("torch._inductor.cpu_vec_isa:valid_vec_isa_list")

# For good, from the first trace, where Inductor has no setting for the CPU to build for.
COMPILER_FLAGS = _at("torch._inductor.cpp_builder:_get_optimization_cflags")

# For good, from the first GPU graph that torch's loader loads: Triton looks for its modules where they were stored.
TRITON_PLATFORM = _at("triton.runtime.build:platform_key")

# For one trace: they keep what Dynamo would throw away.
FINISH_ATTEMPT = _at("torch._dynamo.output_graph:OutputGraph.call_cleanup_hooks")
BUILD_GUARDS = _at("torch._dynamo.guards:CheckFunctionManager.__init__")
OPTIMIZER_ARGUMENTS = _at("torch._dynamo.variables.optimizer:OptimizerVariable.get_python_args")

# For one trace: they show which objects Dynamo looks at, or make it guard what it would take on trust.
CREATE_TRACER = _at("torch._dynamo.symbolic_convert:InstructionTranslator.__init__")
RUN_TRACER = _at("torch._dynamo.symbolic_convert:InstructionTranslator.run")
TAKE_AS_CONSTANT = _at("torch._dynamo.variables.functions:invoke_and_store_as_constant")
DICT_ITEMS = _at("torch._dynamo.variables.dicts:ConstDictVariable.items", is_added=True)
SET_ITEMS = _at(
    "torch._dynamo.variables.sets|torch._dynamo.variables.dicts:BaseSetVariable|SetVariable.items", is_added=True
)
CAN_REUSE_REGION = _at("torch._dynamo.variables.invoke_subgraph:has_reuse_entries", since="2.12")
IS_STANDARD_MODULE = _at("torch._dynamo.symbolic_convert:is_stdlib")

# For one trace, on Python 3.11: these run only torch's and Python's own code, and are faster with no trace function.
UNWATCHED = {
    place: _at(place)
    for place in (
        "torch._subclasses.fake_tensor:FakeTensorMode._output_from_cache_entry",
        "torch._subclasses.fake_tensor:FakeTensorMode._cache_key",
        *(f"torch.fx.experimental.sym_node:SymNode._{name}" for name in ("add", "mul", "eq", "ne", "ge", "gt", "lt")),
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.get_line_of_code_header",
    )
}

# For one trace: Dynamo would lose what is assigned to an attribute after a higher-order operator.
ATTRIBUTE_WRITES = _at(
    "torch._dynamo.variables.dicts:SideEffectsProxyDict.side_effects", is_added=True, since="2.12", until="2.15"
)

# For one trace: they steer which sizes are dynamic, and which the kernels are tuned for.
RECORD_TENSOR_SIZES = _at("torch._dynamo.variables.builder:record_automatic_dynamic")
MERGE_SIZES = _at("torch._dynamo.variables.builder:process_automatic_dynamic")
SIZE_TO_TUNE_FOR = _at("torch._inductor.sizevars:SizeVarAllocator.optimization_hint")
KERNEL_SIZE = _at("torch._inductor.codegen.cpp:CppKernel.size_hint")

# For one trace that confirms an entry of an older recorder. They act on the tracing thread alone.
CREATE_SYMBOL = _at("torch.fx.experimental.symbolic_shapes:ShapeEnv.create_symbol")
CALLBACK_FOR_STANCE = _at("torch._dynamo.eval_frame:_callback_from_stance")

# For one graph's compile: they capture its parts, and keep torch's own graph caches out of it.
SPLIT_FOR_DDP = _at("torch._dynamo.backends.distributed:DDPOptimizer.compile_fn")
WRAP_GRAPH = _at("torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile")
JOIN_BACKWARD = _at("torch._functorch._aot_autograd.runtime_wrappers:AOTDispatchAutograd.post_compile")
FREEZE = _at("torch._inductor.compile_fx:fw_compiler_freezing")
READ_GRAPH_CACHE = _at("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._lookup")
WRITE_GRAPH_CACHE = _at("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._write_to_local_cache")
GENERATE_CODE = _at("torch._inductor.graph:GraphLowering.compile_to_module")
FINISH_MODULE = _at("torch._inductor.output_code:CompiledFxGraph.post_compile")

# For one graph's compile, or its load by torch's loader: C++ kernels come from the store.
LOAD_KERNEL = _at("torch._inductor.codecache:CppPythonBindingsCodeCache.load_pybinding_async")

# For one graph's compile: each C++ kernel's build starts as soon as its source is there.
DEFINE_KERNEL = _at("torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_kernel")

# For one run of Inductor without a compiler. The first is also how a sandbox hides the compiler.
FIND_COMPILER = _at("torch._inductor.cpp_builder:cpp_compiler_search")
IS_GCC = _at("torch._inductor.cpp_builder:is_gcc")
IS_MSVC = _at("torch._inductor.cpp_builder:is_msvc_cl")

# While a failed vector probe is run again.
NAME_BINARY = _at("torch._inductor.cpp_builder:CppBuilder.get_target_file_path")
BUILD_PROBE = _at("torch._inductor.cpu_vec_isa:VecISA.check_build")

# While the header is precompiled beside the first trace. It acts on that thread alone.
RUN_COMPILER = _at("torch._inductor.cpp_builder:CppBuilder.build")

# While a report is taken: they pause it for a compile, the program's own profiler, or a CUDA graph's capture.
ANNOUNCE_COMPILE = _at("torch._dynamo.callback:CompilationCallbackHandler.install_callbacks")
PREPARE_PROFILER = _at("torch.autograd.profiler:_prepare_profiler")
ENABLE_PROFILER = _at("torch.autograd.profiler:_enable_profiler")
DISABLE_PROFILER = _at("torch.autograd.profiler:_disable_profiler")
BEGIN_CAPTURE = _at("torch.cuda.graphs:CUDAGraph.capture_begin")
END_CAPTURE = _at("torch.cuda.graphs:CUDAGraph.capture_end")

# In a sandbox: torch's own caches are kept in memory. The last is the base class of any that a library adds.
CACHE_BACK_ENDS = {
    name: _at(f"torch._inductor.remote_cache|torch._inductor.runtime.autotune_cache:{name}.backend_override_cls")
    for name in (
        *("LocalAutotuneCache", "RemoteFxGraphCache", "RemoteAOTAutogradCache", "RemoteDynamoPGOCache"),
        *("RemoteAutotuneCache", "RemoteBundledAutotuneCache", "RedisRemoteCache"),
    )
}
