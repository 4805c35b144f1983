"""Finding the scale that a GradScaler put on a backward pass."""

from collections import deque
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base.failures import warn
from .._base.private import base_of
from .._base.trees import tensors_in
from .backward import Graph

_SCALE = "sidecar.scale"
_SEARCH = 64  # nodes from the loss: `scaler.scale(loss)` may be divided or summed afterwards


class LossScales:
    """Follows a scaler's factor from `scaler.scale(loss)` to the passes that carry it."""

    def __init__(self) -> None:
        self._has_seen_scaler = self._has_warned = False
        self._handed_out: Any = WeakIdKeyDictionary()
        """The scale of each gradient, not a parameter's, given since the scaler's last update."""

    def note_scaled(self, scale: Tensor, scaled: Any) -> None:
        """Notes what `scaler.scale` returned."""
        for _, tensor in tensors_in(scaled):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[_SCALE] = scale
                self._has_seen_scaler = True

    def note_pass(self, graph: Graph, inputs: tuple[Any, ...], result: Any) -> None:
        """Notes the gradients that a pass has given, from which a second stage may start."""
        scale = self._find(graph)
        if scale is None:
            return
        sources = (source for node in graph.nodes for source, _ in node.next_functions)
        ends = [*(getattr(source, "variable", None) for source in sources), *inputs]
        grads = [
            end.grad
            for end in ends
            if isinstance(end, Tensor)
            and not isinstance(end, nn.Parameter)
            and (end.is_leaf or end.retains_grad)
        ]
        returned = zip(inputs, result or (), strict=False)
        grads += [grad for end, grad in returned if not isinstance(end, nn.Parameter)]
        self._handed_out.update((_whole(grad), scale) for grad in grads if grad is not None)

    def note_update(self) -> None:
        """Notes that a scaler has finished a step."""
        self._handed_out.clear()

    def of(self, graph: Graph) -> Tensor | None:
        """The scale of a pass, on its device. Warns once if that cannot be told."""
        scale = self._find(graph)
        if scale is None and self._handed_out and not self._has_warned:
            self._has_warned = True
            warn(
                "a backward pass that starts from no scaled loss is taken to be unscaled. If it "
                "carries on the gradients of a scaled one, pass loss_scale=scaler.get_scale"
            )
        return scale

    def _find(self, graph: Graph) -> Tensor | None:
        if not self._has_seen_scaler:
            return None
        queue = deque(edge[0] for edge, _ in graph.roots)
        for _ in range(_SEARCH):
            if not queue:
                break
            node = queue.popleft()
            if _SCALE in node.metadata:
                return node.metadata[_SCALE]  # type: ignore[no-any-return]
            queue.extend(source for source, _ in node.next_functions if source is not None)
        for _, grad in graph.roots:
            if grad is not None and _whole(grad) in self._handed_out:
                return self._handed_out[_whole(grad)]  # type: ignore[no-any-return]
        return None


def _whole(grad: Tensor) -> Tensor:
    base = base_of(grad)
    return grad if base is None else base
