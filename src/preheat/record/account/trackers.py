"""What must be compared of a real object, by the class of the ``VariableTracker`` that Dynamo wraps it in.

A class that is not listed refuses the entry, and a test fails when a release of torch adds one. To place a new class,
read what its methods take from the real object. Names are given without the ending "Variable".
"""

from __future__ import annotations

import enum

from preheat.errors import NotReplayable


class Depth(enum.IntEnum):
    UNREAD = 0
    GUARDED = 1
    SHAPE = 2
    WHOLE = 3


# Reading one of these replaces it by another tracker, or guards its type.
_UNREAD = """
LazyVariableTracker LazyConstant ComputedLazyConstant
"""

# Inputs of the graph. Their guards are translated or refused, and so is the graph that uses them.
_GUARDED = """
Tensor TensorWithTFOverride NumpyNdarray UnspecializedPython FakeItem SymNode TorchScriptObject CustomClassObject Stream
CudaStream XpuStream Event CUDAMemPool TritonKernel DelayGraphBreak WorldMetaClass AutogradEngine FuncTorchInterpreter
TorchFunctionModeStack Comptime ProcessGroup DeviceMesh
"""

# These wrap each part that they read, with a source of its own. One that has no source itself cannot do that, and is
# compared whole.
_SHAPE = """
UserDefinedObject FrozenDataClass Inspect MutableMapping SimpleNamespace UserDefinedDict UserDefinedOrderedDict
UserDefinedDefaultDict UserDefinedSet UserDefinedFrozenset UserDefinedList UserDefinedDeque UserDefinedTuple NamedTuple
StructSequence UnspecializedNNModule UnspecializedBuiltinNNModule FSDPManagedNNModule Optimizer TorchFunctionMode
GenericContextWrapping AutogradFunctionContext LoggingLogger ConstDict OrderedDict DefaultDict DunderDict
NNModuleHooksDict MappingProxy List Tuple Deque Size Slice Range Set Frozenset TupleIterator FunctoolsPartial WeakRef
UserFunction UserMethod SkipFunction WrapperUserFunction WrapperUserMethod FunctionWrapper LruCacheWrapper Property
StaticMethod ClassMethod ClassAttrClassMethod Debugging IgnoredFunction FunctoolsWraps TritonSetAllocatorSkip
"""

# The default: they may read anything of a real object. Most hold other trackers only, and never a real object.
_WHOLE = """
AcceleratorDeviceIndex AssociativeScanHigherOrder AttributeError AutoFunctionalizeHigherOrder AutocastMode
AutogradFunctionApply AutogradFunction BackwardHook BaseBuiltin BaseHOP BaseListIterator BaseList BaseSet BaseTorch
BaseUserFunction BoolBuiltin BoolConstant BoundBuiltinMethod Builtin ByteArrayBuiltin ByteArrayIterator ByteArray
BytesBuiltin BytesConstant CUDADevice CUDAMemPoolContext CallMethod CallTorchbindHigherOrder CatchWarningsCtxManager
Cell Chain CheckpointHigherOrder ClassMethodDescriptor CollectionsNamedTupleFunction CollectiveFunctionRewrite
CommonListMethods ComplexBuiltin ComplexConstant CondHigherOrder ConstantLike Constant ContextVar
ContextWrappedFunctionMixin ContextWrapping ContextlibContextManagerLocalGeneratorObject CountIterator
CreateTMADescriptorExperimental CreateTMADescriptorStable CudagraphOverride CurrentDeviceContext CurrentDevice
CustomClass CustomFunctionHigherOrderOperator DataPtr Deleted DequeIterator DequeReverseIterator Descriptor DictBuiltin
DictItemsIterator DictItems DictIterator DictKeySet DictKeysIterator DictKeys DictValuesIterator DictValues
DictViewIterator DictView DisabledSavedTensorsHooks DispatchKeySet Distributed DualLevelContextManager
DynamoBypassingWrapperHigherOrder DynamoConfigPatch EllipsisConstant ErrorOnGraphBreak Exception
ExecutorchCallDelegateHigherOrder ExportTracepointHigherOrder FSDPParamGroupUseTrainingState FakeId Filter
FlexAttentionBackwardHighOrder FlexAttentionHigherOrder FlexGemmHigherOrder FloatBuiltin FloatConstant FrameSummary
Frame FrozenSetBuiltin FunctionDecoratedByContextlibContextManager FunctionalCall FunctorchHigherOrder
FxTracebackAnnotate GenericDevice GetAttrBuiltin GetAttr GetSetDescriptor GradIncrementNestingCtxManager
GradInplaceRequiresGradCtxManager GradMode HasAttrBuiltin HintsWrapperHigherOrder InferenceMode
InlineAsmElementwiseHigherOrder InspectSignature IntBuiltin IntConstant IntWrapper InvokeSubgraphHigherOrder IterBuiltin
Iterator Itertools JvpIncrementNestingCtxManager Lambda ListBuiltin ListIterator ListReverseIterator
LocalGeneratorFunction LocalGeneratorObject LocalMapWrappedHigherOrder MapHigherOrder Map MemberDescriptor
MethodDescriptor MethodWrapper NameError NestedUserFunction NewGlobal NoneConstant NullContext Null NumpyDType Numpy
Object OpaqueObjectClass OptimizerCapturable OrderedDictItemsIterator OrderedSetClass OrderedSet OutDtypeHigherOrder
PolyfilledFunction PreserveVersionContext PrintHigherOrder ProfilerContext ProfilerRecordFunctionContext
PyTreeGetNodeTypeFunction PyTreeTreeIsLeafFunction PythonModule RandomClass RangeIterator RecordFunction RemovableHandle
ReparametrizeModuleCall RepararametrizeModuleContext RepeatIterator RunWithRNGStateHigherOrder SDPAKernel SDPAParams
ScanHigherOrder SetAttrBuiltin SetBuiltin SetFwdGradEnabledContextManager SetIterator SourcelessGraphModule
SparseTensorCreationSkip StopIteration StrBuiltin StrConstant StreamContext StrictModeHigherOrder StringFormat Super
SwitchHigherOrder SysFunction TMADescriptorExperimental TMADescriptorStable TemporarilyPopInterpreterStackCtxManager
TensorSubclass TorchCtxManagerClass TorchFunctionDisable TorchHigherOrderOperator TorchInGraphFunction
TraceWrappedHigherOrderOperator Traceback TreeMapOnlyFunction TupleBuiltin TupleGetter Type Typing Unknown
UntypedStorage UserDefinedClass UserDefinedComplex UserDefinedConstant UserDefinedExceptionClass
UserDefinedExceptionObject UserDefinedFloat UserDefinedInt UserDefinedStr UserDefined VariableTracker
VmapIncrementNestingCtxManager WhileLoopHigherOrder WhileLoopStackOutputHigherOrder WithEnterFunction WithExitFunction
WrapHigherOrder WrapOperatorHigherOrder WrapWithAutocastHigherOrder WrapWithSetGradEnabledHigherOrder
WrappedMethodDescriptor WrappedNestedUserFunction WrappedSkipFunction WrappedUserFunction WrappedUserMethod
WrapperDescriptor XPUDevice ZipLongest Zip _KwargAttrException _WrappedSkipFunctionMethodDescriptorCommon
BuiltinMethod Enum ObjectIterator TorchVersion UserDefinedEnumClass Placement PlacementClass
"""

_REFUSED = {
    "Random": "a random.Random",
    "NNModule": "a module that Dynamo builds into the graph",
    "KeyedJaggedTensor": "a KeyedJaggedTensor",
    "TritonSetAllocator": "Triton's allocator",
}
_TABLE = {
    name: depth
    for depth, names in zip(Depth, (_UNREAD, _GUARDED, _SHAPE, _WHOLE), strict=True)
    for name in names.split()
}

# The fields in which a tracker keeps the object that it stands for, and those that hold other real objects.
OWN_FIELDS = ("value", "fn", "fn_cls", "wrapper_obj", "descriptor", "cv_obj")
OTHER_FIELDS = ("value_type", "class_type", "user_cls", "exc_type", "traceable_fn", "fwd_fn", "bwd_fn", "allowed_types")


def short_name(kind: type) -> str:
    return kind.__name__.removesuffix("Variable")


def is_listed(kind: type) -> bool:
    return kind.__module__.startswith("torch._dynamo.") and (short_name(kind) in _TABLE or short_name(kind) in _REFUSED)


def depth_of(kind: type) -> Depth:
    if not is_listed(kind):
        raise NotReplayable(f"Dynamo traced a value as a {kind.__name__}, and preheat does not know what that reads")
    if short_name(kind) in _REFUSED:
        raise NotReplayable(f"it uses {_REFUSED[short_name(kind)]}, whose state another process cannot check")
    return _TABLE[short_name(kind)]
