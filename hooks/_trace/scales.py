"""Finding the scale that a GradScaler put on a backward pass."""

from collections import deque
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base.failures import warn
from .._base.private import base_of
from .._base.trees import tensors_in

if TYPE_CHECKING:
    from .passes import Graph

_SCALE = "sidecar.scale"
_SEARCH = 64  # nodes from the loss: `scaler.scale(loss)` may be divided or summed afterwards
_seen = _warned = False
_handed_out: Any = WeakIdKeyDictionary()
"""The scale of each gradient, not a parameter's, that a pass has given since the last `update`."""


def note_scaled(scale: Tensor | None, scaled: Any) -> None:
    global _seen
    for _, tensor in tensors_in(scaled) if scale is not None else ():
        node: Any = tensor.grad_fn
        if node is not None:
            _seen, node.metadata[_SCALE] = True, scale


def note_pass(graph: "Graph", inputs: Any, result: Any) -> None:
    """A second stage of the backward pass may start from what this one has given."""
    scale = _find(graph)
    if scale is None:
        return
    sources = (source for node in graph.nodes for source, _ in node.next_functions)
    ends = [*(getattr(source, "variable", None) for source in sources), *(inputs or ())]
    grads = [
        end.grad
        for end in ends
        if isinstance(end, Tensor)
        and not isinstance(end, nn.Parameter)
        and (end.is_leaf or end.retains_grad)
    ]
    returned = zip(inputs or (), result or (), strict=False)
    grads += [grad for end, grad in returned if not isinstance(end, nn.Parameter)]
    _handed_out.update((_whole(grad), scale) for grad in grads if grad is not None)


def forget() -> None:
    _handed_out.clear()


def of(graph: "Graph") -> Tensor | None:
    global _warned
    scale = _find(graph)
    if scale is None and _handed_out and not _warned:
        _warned = True
        warn(
            "a backward pass that starts from no scaled loss is taken to be unscaled. If it "
            "carries on the gradients of a scaled one, pass loss_scale=scaler.get_scale"
        )
    return scale


def _find(graph: "Graph") -> Tensor | None:
    queue = deque(edge[0] for edge, _ in graph.roots)
    for _ in range(_SEARCH if _seen else 0):
        if not queue:
            break
        node = queue.popleft()
        if _SCALE in node.metadata:
            return node.metadata[_SCALE]  # type: ignore[no-any-return]
        queue.extend(source for source, _ in node.next_functions if source is not None)
    given = (_whole(grad) for _, grad in graph.roots if grad is not None and _handed_out)
    return next((_handed_out[grad] for grad in given if grad in _handed_out), None)


def _whole(grad: Tensor) -> Tensor:
    base = base_of(grad)
    return grad if base is None else base
