"""Finds the loss scale of a backward pass: a GradScaler's, or a factor that was applied by hand."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base.failures import warn
from .._base.options import Scale
from .._base.private import Node, base_of, gradient_metadata, readable
from .._base.private_kernels import constant_factor
from .._base.trees import tensors_in
from .backward import Graph
from .nodes import leaves_of, next_edges

_SCALE = "sidecar.scale"
_SCALING = ("MulBackward0", "MulBackward1", "DivBackward0", "ToCopyBackward0")
_SEARCH = 64  # nodes from the loss: `scaler.scale(loss)` may be divided or summed afterwards
_SEARCH_FLOAT16 = 256  # the loss itself is often computed in float32
_LEAST_ODD_SCALE = 100  # below this, a factor that is no power of two is a weight of the loss
_SECOND_STAGE = (
    "a backward pass that starts from no scaled loss is taken to be unscaled. If it carries on the "
    "gradients of a scaled one, pass loss_scale=scaler.get_scale"
)
_UNKNOWN = (
    "a float16 backward pass is multiplied by a factor that may be a loss scale, but is taken not "
    "to be. If it is one, give it as `sidecar run --loss-scale N`, or as loss_scale= in Python"
)


class LossScales:
    """Marks the output of `scaler.scale(loss)`, and finds that mark again when backward starts."""

    def __init__(self) -> None:
        self.has_seen_scale = False
        self._warnings: set[str] = set()
        self._handed_out: Any = WeakIdKeyDictionary()
        """The scale of each input gradient computed since the scaler's last update."""

    def note_scaled(self, scale: Tensor, scaled: Any) -> None:
        """Notes what `scaler.scale` returned."""
        for _, tensor in tensors_in(scaled):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[_SCALE] = scale
                self.has_seen_scale = True

    def note_pass(self, graph: Graph, inputs: tuple[Any, ...], result: Any) -> None:
        """Remembers the scale of the input gradients that a pass computed.

        A pipeline's next stage starts from those, as in `hidden.backward(detached.grad)`.
        """
        scale = self._of_scaler(graph)
        if scale is None:
            return
        ends = [*leaves_of(graph.nodes), *inputs]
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

    def of(self, graph: Graph) -> Scale:
        """The loss scale of a pass, a number or a tensor on its device. Warns once if in doubt."""
        if not self.has_seen_scale and not (
            graph.roots and graph.roots[0][0][0].name() in _SCALING
        ):
            return None
        if (scale := self._of_scaler(graph)) is not None:
            return scale
        if self._handed_out:
            self._warn(_SECOND_STAGE)
        return self._by_hand(graph)

    def _of_scaler(self, graph: Graph) -> Tensor | None:
        """The scale of a GradScaler's loss, or of the gradient that the pass starts from."""
        if not self.has_seen_scale:
            return None
        for node in islice(_from_the_loss(graph), _SEARCH):
            if _SCALE in node.metadata:
                return node.metadata[_SCALE]  # type: ignore[no-any-return]
        for _, grad in graph.roots:
            if grad is not None and _whole(grad) in self._handed_out:
                return self._handed_out[_whole(grad)]  # type: ignore[no-any-return]
        return None

    def _by_hand(self, graph: Graph) -> float | None:
        """Finds a manual loss scale: a power of two that multiplies a float16 model's loss."""
        factor = _last_factor(graph)
        if factor is None or (isinstance(factor, float) and not factor > 1):
            return None
        nodes = islice(_from_the_loss(graph), _SEARCH_FLOAT16)
        if not any(each.dtype is torch.float16 for n in nodes for each in gradient_metadata(n)):
            return None
        if isinstance(factor, float) and math.frexp(factor)[0] == 0.5:
            return factor
        if isinstance(factor, Tensor) or factor >= _LEAST_ODD_SCALE:
            self._warn(_UNKNOWN)
        return None

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)


def _from_the_loss(graph: Graph) -> Iterator[Node]:
    """Yields the nodes of a graph breadth first, starting at the loss."""
    queue = deque(edge[0] for edge, _ in graph.roots)
    seen = {None, *queue}
    while queue:
        yield (node := queue.popleft())
        sources = [source for source, _ in next_edges(node) if source not in seen]
        seen.update(sources)
        queue.extend(sources)


def _last_factor(graph: Graph) -> float | Tensor | None:
    """The constant that the loss was last multiplied by. It stays a tensor if it is on a device."""
    if len(graph.roots) != 1:
        return None
    node = graph.roots[0][0][0]
    while node is not None and node.name() in ("DivBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]  # as when gradients are accumulated
    factor = None if node is None else constant_factor(node)
    if isinstance(factor, Tensor) and readable(factor):
        factor = factor.flatten().tolist()[0]
    return float(factor) if isinstance(factor, int) else factor


def _whole(grad: Tensor) -> Tensor:
    base = base_of(grad)
    return grad if base is None else base
