"""Signs that the loss treats a site's samples as if they were its timesteps."""

from typing import Any

import torch
from torch import Tensor

from .._base.private import node_id
from .._graph.backward import Graph
from .._signals.collector import SitePass
from .measures import measure

_FEWEST_SAMPLES, _FEWEST_TIMESTEPS = 3, 4
_INDEXING = ("SelectBackward0", "SliceBackward0")
_MOST_HOOKED, _MOST_FEATURES = 32, 8


class AxisSigns:
    """Each sign is a measure, which is 0 where it is not seen."""

    def __init__(self, at: SitePass) -> None:
        self._at = at
        self._indexed: list[tuple[torch.Size, int]] = []
        """For each indexing between the site and the loss: the shape, and the elements taken."""

    def attach(self, graph: Graph) -> None:
        """Listens to the indexing that comes after the site's last call."""
        last = self._at.site.target.history.last
        if last is None:
            return
        later = (node for node in graph.nodes if node_id(node) >= last.end_node)
        for node in [node for node in later if node.name() in _INDEXING][:_MOST_HOOKED]:
            self._at.listen(node.register_hook, self._note_indexing)

    def _note_indexing(self, whole: Any, part: Any) -> None:
        if whole[0] is not None and part[0] is not None and not whole[0].is_nested:
            self._indexed.append((whole[0].shape, part[0].numel()))

    def measure_indexed(self, enters: Tensor) -> None:
        """`samples_indexed` counts them, if the loss reads only the last few samples or the first.

        They must be taken by an index. A mask that leaves only those is no mistake.
        """
        steps, batch = enters.shape
        if batch < _FEWEST_SAMPLES:
            return
        counts = {
            taken * batch // shape.numel()
            for shape, taken in self._indexed
            if sorted(shape[:2]) == sorted((steps, batch)) and taken
        }
        throughout, live = enters.all(0), enters.any(0)
        found = torch.zeros_like(live[0])
        for count in counts:
            if 1 <= count <= batch // 3:
                found |= throughout[-count:].all() & ~live[:-count].any()
            # With a pass for each sample, the first check would see the first sample alone.
            if count == 1 and not self._at.backward.retains_graph:
                found |= throughout[0] & ~live[1:].any()
        measure(self._at, "samples_indexed", found * live.sum(), batch)

    def measure_pooled(self, grad: Tensor, outputs: Tensor) -> None:
        """`samples_pooled` and `samples_picked`, from `[timesteps, samples, features]`."""
        steps, batch, _ = grad.shape
        if batch >= _FEWEST_SAMPLES and steps >= _FEWEST_TIMESTEPS:
            grad, outputs = grad[..., :_MOST_FEATURES], outputs[..., :_MOST_FEATURES]
            measure(self._at, "samples_pooled", _is_pooled(grad, outputs), batch)
            measure(self._at, "samples_picked", _is_picked(grad != 0), batch)


def _is_pooled(grad: Tensor, outputs: Tensor) -> Tensor:
    """Whether samples that differ get one gradient, which differs from timestep to timestep."""
    is_shared = (grad == grad[:, :1]).all() & (outputs != outputs[:, :1]).any()
    changes = grad[1:, 0] - grad[:-1, 0]
    # A linear loss with a discount in time also treats all samples alike, but goes one way.
    is_irregular = ((changes > 0).any(0) & (changes < 0).any(0)).any()
    return is_shared & (changes != 0).any(1).all() & is_irregular


def _is_picked(hits: Tensor) -> Tensor:
    """Whether each timestep has one sample read, as by a maximum or a gather over the samples."""
    is_one_each = (hits.sum(1) <= 1).all() & hits.flatten(1).any(1).all()
    live = hits.any(0).any(1)
    # With one timestep read of every sample, that may be chance.
    is_uneven = (hits.sum(0) > 1).any() | ~live.all()
    return is_one_each & is_uneven & (live.sum() > 2)
