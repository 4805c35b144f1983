"""Which nodes of an autograd graph may be run twice.

At the defaults, only those that are known to do nothing but compute gradients. A user who asks for
`reach` or `influence` by name also allows the rest, except those that are known to break.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from .._base.private import SHOWS_SAVED_HOOKS, Node, function_of, recomputes
from .._base.private_nodes import saved_tensor_hook
from .._intercept.process import TRACER

IDENTITIES = ("RegisterPostBackwardFunctionBackward", "BackwardHookFunctionBackward")
"""FSDP and module hooks add these only for their side effects. A second gradient skips them."""
_IN_PLACE_ON_A_VIEW = "torch::autograd::CopySlices"
_ONCE_ONLY = ("CudnnRnn", "MiopenRnn", "LstmMps", "CompiledFunction", "torch::autograd::CppNode")
_COLLECTIVES = ("torch.distributed", "torch.nn.modules._functions")
_RECOMPUTED = "it runs under a checkpoint, whose graph cannot be run twice"

_KNOWN_PURE = """
    Abs Acos Add Addcdiv Addcmul Amax Amin Angle Asin Asinh Atan Atan2 Atanh Ceil Clamp ClampMax
    ClampMin Complex Conj ConjPhysical Copysign Cos Cosh Cumprod Cumsum Div Erf Erfc Exp Exp2 Expm1
    Floor Fmod Frac Hypot Lerp Lgamma LinalgVectorNorm Log Log10 Log1P Log2 Logaddexp Logcumsumexp
    Logit Logsumexp Max Maximum Mean Median Min Minimum Mul NanToNum Neg Norm Polar Pow Prod
    Reciprocal Remainder Renorm Round Rsqrt Rsub Sgn Sign Sin Sinh Sort Sqrt Std StdMean Sub Sum
    Tan Topk Trunc Var VarMean Where Xlogy

    Celu Elu Gelu Glu Hardshrink Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid LogSoftmax
    Mish PreluKernel Relu SafeSoftmax Sigmoid Silu Softmax Softplus Softshrink Tanh Threshold

    Addbmm Addmm Addmv Addr Baddbmm Bmm Cdist Dot EuclideanDist FftC2C FftC2R FftR2C
    LinalgCholeskyEx LinalgCross LinalgInvEx LinalgMatrixExp LinalgSolveEx LinalgSolveTriangular
    Linear Matmul Mm Mv SparseAddmm Trace Trilinear

    AdaptiveAvgPool2D AdaptiveMaxPool2D AvgPool2D AvgPool3D Col2Im Convolution CudnnBatchNorm
    Embedding FusedRmsNorm GridSampler2D Im2Col MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices
    MkldnnRnnLayer MseLoss NativeBatchNorm NativeBatchNormLegit NativeDropout NativeGroupNorm
    NativeLayerNorm PixelShuffle ReflectionPad1D ReflectionPad2D ReplicationPad1D ReplicationPad2D
    ScaledDotProductEfficientAttention ScaledDotProductFlashAttention
    ScaledDotProductFlashAttentionForCpu ThnnFusedGruCell ThnnFusedLstmCell UpsampleBilinear2D
    UpsampleLinear1D UpsampleNearest1D UpsampleNearest2D WeightNormInterface

    Alias AsStrided Cat Clone ConstantPadNd DiagEmbed Diagonal Expand Fill Flip Gather Index
    IndexAdd IndexCopy IndexFill IndexPut IndexPutImpl IndexSelect MaskedFill MaskedScatter
    MaskedSelect PackPaddedSequence Permute Repeat ReshapeAlias Roll Scatter ScatterAdd
    ScatterReduce Select SelectScatter Slice SliceScatter Split SplitWithSizes Squeeze Stack T
    ToCopy Transpose Tril Triu Unbind Unfold UnsafeSplit UnsafeSplitWithSizes UnsafeView Unsqueeze
    View ViewAsComplex ViewAsReal Zero torch::autograd::CopyBackwards
"""
KNOWN_PURE = frozenset(_KNOWN_PURE.split())
"""Torch's own nodes that have no side effect, each without its ending, such as `Backward0`."""


class Refusal(NamedTuple):
    """Why some nodes will not be run twice."""

    reason: str
    can_be_allowed: bool = False
    """They would be, if the user asked for the signal by name."""


def why_not_twice(
    nodes: Iterable[Node], is_checkpointed: bool, is_asked_for: bool
) -> Refusal | None:
    """Why these nodes must not be run twice, or None if they may be."""
    if is_checkpointed:
        return Refusal(_RECOMPUTED)
    may_hide_function = not is_asked_for and _has_in_place_function(torch.autograd.Function)
    for node in nodes:
        name, hook = node.name(), saved_tensor_hook(node)
        if name.startswith("CheckpointFunction") or _may_recompute(node, hook):
            return Refusal(_RECOMPUTED)
        if name.startswith(_ONCE_ONLY):
            return Refusal(f"{name} is on its way, and cannot be run twice")
        if is_function(node):
            is_safe = name in IDENTITIES or is_ours(node)
            if not is_safe and function_of(node).__module__.startswith(_COLLECTIVES):
                return Refusal(f"{name} is on its way, and would talk to the other ranks again")
        else:
            is_safe = not may_hide_function if name == _IN_PLACE_ON_A_VIEW else _is_pure(name)
        if not (is_safe or is_asked_for):
            return Refusal(f"{name} is on its way, and would run twice", can_be_allowed=True)
        if hook is not None and not is_asked_for:  # an offloader may give a tensor back only once
            return Refusal(f"a saved-tensor hook of {name} would run twice", can_be_allowed=True)
    return None


def is_function(node: Node) -> bool:
    """Whether an `autograd.Function` made a node, so that its backward is Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_ours(node: Node) -> bool:
    """Whether the node of an `autograd.Function` is one that this package added."""
    return function_of(node).__module__.startswith("sidecar.")


@cache
def _is_pure(name: str) -> bool:
    return re.sub(r"Backward\d+$", "", name) in KNOWN_PURE


def _has_in_place_function(kind: Any) -> bool:
    """CopySlices does not show the node that it wraps, which could be such a Function's."""
    if not kind.__module__.startswith("torch."):
        methods = (
            getattr(each, "__wrapped__", each) for each in (kind.forward, kind.setup_context)
        )
        if any(
            "mark_dirty" in each.__code__.co_names for each in methods if hasattr(each, "__code__")
        ):
            return True
    return any(map(_has_in_place_function, kind.__subclasses__()))


def _may_recompute(node: Node, saved_hook: object) -> bool:
    if not SHOWS_SAVED_HOOKS:
        return bool(TRACER.checkpoint_frames)
    return saved_hook is not None and recomputes(node)
