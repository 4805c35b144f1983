"""The private torch APIs in general use. tests/hooks/base/test_private.py pins each one.

The other `private_*.py` files have those for one subject each.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
import torch.jit._recursive
import torch.utils._pytree
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from sidecar.terms.guards import own_errors

Node: TypeAlias = Any
"""An autograd node, or a placeholder for one under a reentrant checkpoint."""
_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_C: Any = torch._C

SHOWS_SAVED_HOOKS = hasattr(_C._autograd.SavedTensor, "unpack_hook")
"""Whether `recomputes` can be asked. In torch 2.9 a node does not tell."""
pytree: Any = torch.utils._pytree
LEAF = 2**64 - 1
"""The node id of every AccumulateGrad, the node that adds to a leaf tensor's `.grad`."""
KERNELS: Any = torch._VF
"""The namespace in which nn.LSTM, nn.GRU, nn.RNN and their cells look up their kernels."""
ENGINE = (torch.autograd, "_engine_run_backward")
"""Called by both `backward` and `grad`, as (roots, gradients, retain, create_graph, inputs)."""
SCRIPTER = (torch.jit._recursive, "create_script_module")
SCRIPTED_CALL = (torch.jit.ScriptModule, "_call_impl")
"""What calling a scripted module from Python runs."""
CHECKPOINT_NODE: Any = torch.utils.checkpoint.CheckpointFunction._backward_cls
FRAME_INIT = (torch.utils.checkpoint._CheckpointFrame, "__init__")
"""The constructor of torch's record of one non-reentrant checkpoint, with its `recompute_fn`."""

TENSOR_HOOKS, TAKE_HOOKS = "_backward_hooks", "_register_hook_dict"
"""The attribute with a tensor's hooks, and the node method that takes those hooks over."""

is_compiling = functools.cache(torch.compiler.is_dynamo_compiling)
"""True while `torch.compile` traces, as Dynamo ignores the cache. Otherwise it runs no Python."""

next_node_id: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""
node_id: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
"""A node's sequence number. Each thread numbers its nodes in the order of creation."""
version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Counts the in-place changes to a tensor and its views."""


identity: Callable[[Tensor], int] = operator.attrgetter("_cdata")
"""The address of a tensor's implementation. Unlike `id`, it changes with `swap_tensors`."""

parameter_table: Callable[[nn.Module], Any] = operator.attrgetter("_parameters")
"""A faster `own_parameters`, for hot code. Under TorchScript the result is not a real dict."""

is_cuda_initialized: Callable[[Any], bool] = operator.attrgetter("_initialized")
"""Takes `torch.cuda`. It is `torch.cuda.is_initialized` with no Python."""

norms_of: Callable[..., Sequence[Tensor]] = partial(torch._foreach_norm, ord=2)
"""The norm of each tensor, in an optional `dtype`. On a GPU they share a few kernels."""

graph_task_id: Callable[[], int] = _C._current_graph_task_id
"""The id of the backward call that this thread works for, or -1. Later calls have higher ids."""


set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled

count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
"""How many `TorchDispatchMode`s, such as a FLOP counter, see this thread's operations."""

_TRACING_MODES = (_C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE)
_BATCHED_GRADIENTS = _C._parse_dispatch_key("VmapMode")  # on under `is_grads_batched`


def in_backward() -> bool:
    """Whether this thread is running a node or a hook."""
    return graph_task_id() != -1


def use_up_node_id(leaf: Tensor) -> int:
    """Takes the next node id, so that no real node gets it. `leaf` must require a gradient."""
    with without_function_modes():
        enabled = torch.is_grad_enabled()
        _C._set_grad_enabled(True)
        try:
            return node_id(leaf.view_as(leaf).grad_fn)
        finally:
            _C._set_grad_enabled(enabled)


def without_function_modes() -> AbstractContextManager[None]:
    """Hides operations from `__torch_function__`."""
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def transforming() -> bool:
    """Whether code runs under `jit.trace`, `export`, `make_fx`, `vmap` or a similar transform."""
    return bool(
        _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_BATCHED_GRADIENTS)
        or (count_dispatch_modes() and any(map(_C._get_dispatch_mode, _TRACING_MODES)))
        or torch.compiler._is_compiling_flag
    )


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view, if it is one."""
    return tensor._base


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's parameters, read without running a parametrization."""
    own = module._parameters
    return own if type(own) is dict else dict(own.items())  # TorchScript has a wrapper


def children(module: nn.Module) -> dict[str, Any]:
    """A module's children. Unlike `named_children`, it lists a shared one under each name."""
    return module._modules


def cached_weights() -> dict[tuple[int, str], Tensor | None]:
    """What `parametrize.cached` holds, by the module's id and the weight's name."""
    return nn.utils.parametrize._cache


def revive_hooks(tensor: Tensor) -> dict[int, Any]:
    """Returns a tensor's hooks, and registers them again, as `swap_tensors` disconnects them."""
    hooks = tensor._backward_hooks
    if hooks:
        tensor._backward_hooks = hooks
    return hooks or {}


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """A scaler's scale tensor, which `update` changes in place. `get_scale` would sync the GPU."""
    return scaler._scale


def gradient_metadata(node: Node) -> Sequence[Any]:
    """The `shape`, `dtype` and `device` of each gradient that a node takes."""
    return node._input_metadata  # type: ignore[no-any-return]


def function_of(node: Node) -> type:
    """The `autograd.Function` that made a node."""
    return node._forward_cls  # type: ignore[no-any-return]


def readable(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one on the CPU, so that reading a value causes no sync."""
    return tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None) -> Tensor:
    """`x @ weight.T + bias + plus`, by oneDNN."""
    linear = torch.ops.mkldnn._linear_pointwise
    if plus is None:
        return linear.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return linear.binary(x, plus, weight, bias, "add")  # type: ignore[no-any-return]


def keeps_gates(x: Tensor) -> bool:
    """Whether `onednn_gates` may succeed for a layer with this input or output."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)  # a checkpoint would recompute
    return hooks is None and readable(x) and x.dtype == torch.float32


def onednn_gates(output: Tensor) -> Tensor | None:
    """An LSTM layer's gates, `[rows, 4 * hidden]`, from the workspace that oneDNN keeps.

    That saves the replay half of its matrix products. The layout is undocumented, so the caller
    must check the values.
    """
    node: Node = output.grad_fn
    if not keeps_gates(output) or node is None or node.name() != "MkldnnRnnLayerBackward0":
        return None
    rows, width = output.shape[0] * output.shape[1], 4 * output.shape[2]
    stride = -(-width // 16) * 16
    stride += 16 * (stride % 256 == 0)
    workspace = node._saved_result3[: 4 * rows * stride]
    if len(workspace) < 4 * rows * stride or not readable(workspace):
        return None
    return workspace.view(torch.float32).view(rows, stride)[:, :width]  # type: ignore[no-any-return]


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """A weight in the layout that is quickest for `onednn_linear` on so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)  # type: ignore[no-any-return]


@functools.cache
def _saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def recomputes(node: Node) -> bool:
    """Whether running a node may make a non-reentrant checkpoint recompute."""
    try:
        groups = [getattr(node, name) for name in _saved_attributes(node.__class__)]
    except own_errors(RuntimeError):  # already freed, which the engine is about to report
        return False
    return any(
        getattr(slot.unpack_hook, "__module__", None) == "torch.utils.checkpoint"
        for group in groups
        for slot in (group if isinstance(group, tuple) else (group,))
    )


def untracked() -> AbstractContextManager[None]:
    """Skips autograd's bookkeeping of views and versions, half the cost of a small operation."""
    return _C._AutoDispatchBelowADInplaceOrView()  # type: ignore[no-any-return]


def tracked() -> AbstractContextManager[None]:
    """Turns autograd back on, inside `untracked`. It is `inference_mode(False)` with no Python."""
    return _C._InferenceMode(False)  # type: ignore[no-any-return]


def without_autocast() -> AbstractContextManager[None]:
    """Turns autocast off for every type of device."""
    return _C._DisableAutocast()  # type: ignore[no-any-return]


def checkpoint_frame() -> tuple[Any, bool]:
    """The non-reentrant checkpoint that is running, and whether it is being recomputed."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return None, False
    pack = getattr(hooks[0], "__wrapped__", hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return (cells["frame"].cell_contents if "frame" in cells else None), False


def checkpoint_hooks(frame: Any) -> AbstractContextManager[None]:
    """The saved-tensor hooks under which a non-reentrant checkpoint runs its first pass."""
    return torch.utils.checkpoint._checkpoint_hook(frame)


def _skip(function: _F, callees: bool) -> _F:
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def eager(function: _F) -> _F:
    """Keeps `torch.compile` off a function and its callees, without importing the compiler."""
    return _skip(function, callees=True)


def eager_shell(function: _F) -> _F:
    """Keeps `torch.compile` off a wrapper's own code. What the wrapper calls is still compiled."""
    return _skip(function, callees=False)


def outside_graphs(function: _F) -> _F:
    """Makes `torch.compile` end its graph, and call the function as it is."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return eager(function)


@eager
def hidden_from_modes(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function so that no dispatch mode of the script's sees its operations."""
    if not count_dispatch_modes():
        return function(*args)
    with _disable_current_modes():
        return function(*args)


def seen_by_modes(function: Callable[..., _T]) -> Callable[..., _T]:
    """Wraps a function so that the active dispatch modes see it, even in `hidden_from_modes`."""
    modes = [_C._get_dispatch_stack_at(k) for k in range(count_dispatch_modes())]

    def call_with_modes(*args: Any) -> _T:
        with ExitStack() as stack:
            for mode in modes[count_dispatch_modes() :]:
                _C._push_on_torch_dispatch_stack(mode)
                stack.callback(_C._pop_torch_dispatch_stack, None)
            return function(*args)

    return call_with_modes if modes else function


def has_compiled() -> bool:
    """Whether `torch.compile` has made a graph in this process."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    return module is not None and bool(module.output_codes.seen)


def is_replica(module: nn.Module) -> bool:
    """Whether a module is one of the short-lived copies that nn.DataParallel runs on each GPU."""
    return bool(vars(module).get("_is_replica"))


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is dense, has values, and is of no subclass that changes its operations."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_inference())
    )
