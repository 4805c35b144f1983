"""What torch's recurrent kernels leave in the graph, and what their backward pass reads.

None of it is promised. tests/hooks/base/test_private_kernels.py pins each fact.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.backends.cudnn.rnn import get_cudnn_mode
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.terms.guards import own_errors

from .private import Node, gradient_metadata, hidden_from_modes, tracked

_C: Any = torch._C
_task_id, _saved_hooks = _C._current_graph_task_id, _C._autograd._top_saved_tensors_default_hooks
_is_tracing, _is_transforming = _C._is_tracing, _C._are_functorch_transforms_active

_has_key, _BATCHED = _C._dispatch_tls_is_dispatch_key_included, _C._parse_dispatch_key("VmapMode")

ONEDNN_NODE = "MkldnnRnnLayerBackward0"
"""The node of one direction of one LSTM layer that oneDNN ran."""

keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass retains its graph."""
running_node: Callable[[], Node] = _C._current_autograd_node
"""Inside a node's hook, returns that node. Its saved tensors last until all its hooks have run."""
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
"""Whether autocast is on for any type of device."""


def has_saved_tensor_hooks() -> bool:
    """Whether what autograd saves now goes through hooks, as under a checkpoint."""
    return _saved_hooks(False) is not None


def is_ordinary() -> bool:
    """Whether a call runs outside any backward pass, checkpoint, dispatch mode or transform.

    It combines `in_backward`, `checkpoint_frame` and `transforming` into one Python call.
    """
    return not (
        _task_id() != -1
        or _saved_hooks(False)
        or _is_tracing()
        or _is_transforming()
        or _has_key(_BATCHED)
        or _C._len_torch_dispatch_stack()
        or torch.compiler._is_compiling_flag
    )


def onednn_workspace(node: Node) -> Tensor:
    """The bytes that oneDNN's forward pass hands to its backward pass, which writes to them too."""
    return node._saved_result3  # type: ignore[no-any-return]


def onednn_output(node: Node) -> Tensor:
    """What a node's direction returned, `[steps, batch, hidden]`, detached."""
    return node._saved_result0.data  # type: ignore[no-any-return]


def direction_nodes(output: Tensor, directions: int) -> list[Node]:
    """The node that made each direction's part of a layer's output. Empty if there is none."""
    node: Node = output.grad_fn
    if node is not None and node.name() == "ViewBackward0":  # packed samples of one length
        node = node.next_functions[0][0]
    if node is None:
        return []
    if directions == 1:
        return [node]
    halves = [source for source, _ in node.next_functions]
    if node.name() != "CatBackward0" or len(halves) != directions or None in halves:
        return []
    return halves


def timestep_nodes(joined: Node) -> list[Node]:
    """The node of each timestep's `h`, given the node that stacks them. Empty if any has none."""
    if joined.name() not in ("StackBackward0", "CatBackward0"):
        return []
    nodes = [source for source, _ in joined.next_functions]
    return [] if None in nodes else nodes


def cell_state_node(h: Node) -> Node | None:
    """The node of an LSTM's `c`, from that of `h = o * tanh(c)`, which may be projected."""
    if h.name() == "MmBackward0":
        h = h.next_functions[0][0]
    if h is None or h.name() != "MulBackward0":
        return None
    tanh = h.next_functions[1][0]
    if tanh is None or tanh.name() != "TanhBackward0":
        return None
    c = tanh.next_functions[0][0]
    return c if c.name() == "AddBackward0" else None


def suits_onednn(x: Tensor, initial: list[Tensor], is_ragged: bool) -> bool:
    """Whether torch gives a fused layer to oneDNN when gradients are on."""
    is_plain_lstm = len(initial) == 2 and initial[0].shape == initial[1].shape
    if not (is_plain_lstm and x.is_cpu) or is_ragged:
        return False
    if not (_C._has_mkldnn and _C._get_mkldnn_enabled()):
        return False
    if x.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return x.dtype == torch.float32


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target. On a GPU they share a kernel."""
    torch._foreach_copy_(targets, sources)


def maxima_of(tensors: list[Tensor]) -> list[Tensor]:
    """The largest element of each tensor, or NaN if it has one. On a GPU they share a kernel."""
    return list(torch._foreach_max(tensors))


def untraced_grad(output: Tensor, leaf: Tensor, grad: Tensor) -> Tensor:
    """`torch.autograd.grad` on a graph of our own, which it keeps. The tracer does not see it."""
    engine: Any = torch.autograd.Variable._execution_engine
    with tracked():
        found = engine.run_backward((output,), (grad,), True, False, (leaf,), False, False)
    return found[0]  # type: ignore[no-any-return]


def wants_flat_weights(weight: Tensor) -> bool:
    """Whether cuDNN runs this weight's layer. MIOpen lays out the weights by itself."""
    return weight.is_cuda and torch.backends.cudnn.enabled and torch._use_cudnn_rnn_flatten_weight()


def flat_copies(weights: list[Tensor], mode: str, layers: int, bidirectional: bool) -> list[Tensor]:
    """Detached copies of a built-in's weights. For cuDNN they lie in one buffer, in its layout."""
    if not wants_flat_weights(weights[0]):
        return [weight.detach().clone() for weight in weights]
    copies = [weight.data for weight in weights]  # flattening points these at the new buffer
    _flatten(copies, mode, layers, bidirectional)
    return copies


def _flatten(weights: list[Tensor], mode: str, layers: int, bidirectional: bool) -> Tensor:
    """Moves weights into one buffer, and returns it."""
    each = len(weights) // (layers * (1 + bidirectional))
    projected, hidden = weights[each - 1].shape if each % 2 else (0, weights[1].shape[1])
    sizes = weights[0].shape[1], get_cudnn_mode(mode), hidden, projected, layers
    with torch.cuda.device_of(weights[0]), torch.no_grad():
        return torch._cudnn_rnn_flatten_weight(weights, each, *sizes, False, bidirectional)


def cudnn_rnn(
    mode: str,
    x: Tensor,
    initial: list[Tensor],
    weights: list[Tensor],
    layers: int,
    batch_first: bool,
    dropout: float,
    bidirectional: bool,
    batch_sizes: list[int],
    dropout_state: Tensor,
) -> Tensor:
    """The output of cuDNN's kernel in training, with a state for its dropout that we choose."""
    buffer, (h, c) = _flatten(weights, mode, layers, bidirectional), [*initial, None][:2]
    size, hidden = initial[0].shape[-1], initial[-1].shape[-1]
    given: Any = x, weights, len(weights) // len(initial[0]), buffer, h, c, get_cudnn_mode(mode)
    sizes = hidden, 0 if size == hidden else size, layers
    options = batch_first, dropout, True, bidirectional, batch_sizes, dropout_state
    return torch._cudnn_rnn(*(given + sizes + options))[0]


class DropoutStateCopier(TorchDispatchMode):
    """Copies the state from which cuDNN is about to draw its dropout masks. It changes no call."""

    state: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._cudnn_rnn.default and args[-1] is not None:
            with suppress(torch.OutOfMemoryError):
                self.state = hidden_from_modes(args[-1].clone)
        return func(*args, **(kwargs or {}))


def when_engine_is_done(callback: Callable[[], None]) -> None:
    """In a hook: has `callback` called once every node has run, after those queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def constant_factor(node: Node) -> Tensor | float | None:
    """If a node multiplies by one number that needs no gradient, that number."""
    if node.name() != "MulBackward0" or gradient_metadata(node)[0].shape not in ([], [1]):
        return None
    left, right = (source for source, _ in node.next_functions)
    if left is not None and right is not None:
        return None
    name = "other" if right is None else "self"
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) is not None:
        return None  # reading it would run the user's hook, or a checkpoint
    try:
        return getattr(node, f"_saved_{name}")  # type: ignore[no-any-return]
    except own_errors(RuntimeError):  # it was freed or changed, as the engine is about to report
        return None
