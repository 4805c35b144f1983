"""What torch's recurrent kernels leave in the graph, and what their backward pass reads.

None of it is promised. tests/hooks/base/test_private_kernels.py pins each fact.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .private import Node

_C: Any = torch._C
_task_id, _saved_hooks = _C._current_graph_task_id, _C._autograd._top_saved_tensors_default_hooks
_is_tracing, _is_transforming = _C._is_tracing, _C._are_functorch_transforms_active
_is_compiling = torch.compiler.is_compiling

ONEDNN_NODE = "MkldnnRnnLayerBackward0"
"""The node of one direction of one LSTM layer that oneDNN ran."""

keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass retains its graph."""
running_node: Callable[[], Node] = _C._current_autograd_node
"""In a node's hook: that node. It has its saved tensors until all its hooks have run."""
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
"""Whether autocast is on for any type of device."""


def has_saved_tensor_hooks() -> bool:
    """Whether what autograd saves now goes through hooks, as under a checkpoint."""
    return _saved_hooks(False) is not None


def is_ordinary() -> bool:
    """Whether a call runs in no backward pass, checkpoint, `jit.trace` or transform.

    It asks in one frame what `in_backward`, `checkpoint_frame` and `transforming` ask in several.
    """
    return not (
        _task_id() != -1
        or _saved_hooks(False)
        or _is_tracing()
        or _is_transforming()
        or _is_compiling()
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
    """The node of each timestep's `h`, if `joined` puts them together and all need a gradient."""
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
