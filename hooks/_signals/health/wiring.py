"""Measures that show mistakes in how a site is wired into its model.

They come from where gradients enter a site. docs/diagnosis.md lists them.
"""

from typing import Any

import torch
from torch import Tensor

from ..._base.axes import NoSuchAxis, batched
from ..._base.private import node_id
from ..._graph.backward import Graph
from ..._graph.builtin_call import FusedCall
from ..._graph.targets import Cell, CustomModule, Fused
from ..._replay.scan import Incoming
from ..collector import Collector, Reached, SitePass
from ..entering import Entering
from ..masks import nonzero
from .measures import measure
from .wiring_padding import MOST_SAMPLES, Extent, measure_padding

_SHORTEST = 3
_INDEXING = ("SelectBackward0", "SliceBackward0")
_MOST_HOOKED = 32


class WiringMeasures(Collector):
    """Looks at the longest sequence of a site. Of a fused stack, it looks at the top layer."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        is_cell = isinstance(at.site.target, Cell)
        self._entering = Entering(at.site, at.backward, is_wanted=is_cell)
        self._indexed: list[tuple[torch.Size, int]] = []
        """For each indexing between the site and the loss: the shape, and the elements taken."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Fused):
            directions = 2 if target.module.bidirectional else 1
            return bool(at.site.layer // directions == target.module.num_layers - 1)
        return isinstance(target, Cell | CustomModule) and at.site.time_dim is None

    def attach(self, graph: Graph) -> None:
        last = self.at.site.target.history.last
        if last is None:
            return
        later = (node for node in graph.nodes if node_id(node) >= last.end_node)
        for node in [node for node in later if node.name() in _INDEXING][:_MOST_HOOKED]:
            self.at.listen(node.register_hook, self._note_indexing)

    def _note_indexing(self, whole: Any, part: Any) -> None:
        if whole[0] is not None and part[0] is not None and not whole[0].is_nested:
            self._indexed.append((whole[0].shape, part[0].numel()))

    def reduce(self, calls: Reached) -> None:
        if not calls:
            return
        site = self.at.site
        sequences = (call.position.sequence for call, _ in calls)
        longest = max(sequences, key=lambda each: (each.length(site.time_dim), each.serial))
        own = [pair for pair in calls if pair[0].position.sequence is longest]
        own.sort(key=lambda pair: pair[0].position.index)
        call, gradients = own[-1]
        if not isinstance(call, FusedCall):
            self._measure_loop(own)
        elif len(longest.shapes) == 1:
            incoming = call.incoming(site.layer, gradients.grads)
            if incoming is not None:
                self._measure_fused(call, incoming)

    def _measure_fused(self, call: FusedCall, incoming: Incoming) -> None:
        at, layout = self.at, call.layout
        is_reverse = bool(at.site.layer % call.directions)
        enters = _where_gradients_enter(call, incoming, is_reverse)
        live = enters.any(0)
        if layout.dense and layout.batch > 1 and incoming.rows[0] is not None:
            self._measure_one_sample(enters.all(0), live, layout.steps)
            self._measure_pooled(layout.pad(incoming.rows[0]))
        if layout.steps < _SHORTEST:
            return
        if layout.mask is None:
            x = layout.pad(call.layers[0].x.flatten(0, -2))
            extent = Extent.of_inputs(x[:, :MOST_SAMPLES])
            measure_padding(at, extent, enters[:, :MOST_SAMPLES], is_reverse)
        else:
            extent = Extent.of_lengths(layout.mask.sum(0)[:MOST_SAMPLES])
            # The last row of an unpacked output is zero for all but the longest samples.
            reads_last_row = ~enters[:-1].any() & (live == layout.mask[-1]).all()
            measure(at, "read_past_end", (~live).float().mean() * reads_last_row, layout.batch)
        if call.directions > 1:
            read = extent.timesteps_read(enters[:, :MOST_SAMPLES], is_reverse)
            counts = live[:MOST_SAMPLES] & (extent.end - extent.start >= _SHORTEST)
            samples = counts.sum()
            measure(at, "read_at_start", (counts & (read <= 1)).sum() / samples.clamp(1), samples)

    def _measure_loop(self, calls: Reached) -> None:
        """`calls` are those of one sequence of a cell, in order."""
        call, gradients = calls[-1]
        sequence = call.position.sequence
        if len(calls) < _SHORTEST or len(calls) != len(sequence.shapes):
            return
        try:
            grad = batched(next(iter(gradients.grads.values()))[None], None, self.at.site.batch_dim)
        except NoSuchAxis:
            return
        live = nonzero(grad[0], 1)
        if len(live) > 1:
            self._measure_one_sample(live, live, len(calls))
        counts = self._entering.of_loop(sequence)
        if counts is None or not all(each.layers for each, _ in calls):
            return
        inputs = [each.layers[0].x for each, _ in calls]
        if len({x.shape for x in inputs}) == 1:
            extent = Extent.of_inputs(torch.stack([x[:MOST_SAMPLES] for x in inputs]))
            # The counts do not say which samples, so all are taken to get each gradient.
            enters = (counts > 0)[:, None] & live[:MOST_SAMPLES]
            measure_padding(self.at, extent, enters, is_reverse=False)

    def _measure_one_sample(self, throughout: Tensor, live: Tensor, steps: int) -> None:
        """Whether the loss reads the last sample alone, by an index and not through a mask."""
        batch = len(live)
        is_indexed = any(
            sorted(shape[:2]) == sorted((steps, batch)) and taken * batch == shape.numel()
            for shape, taken in self._indexed
        )
        measure(self.at, "last_sample_only", throughout[-1] & ~live[:-1].any() & is_indexed, batch)

    def _measure_pooled(self, grad: Tensor) -> None:
        """Whether the loss reads a sum over the samples, and tells the timesteps apart."""
        part = grad[:, :MOST_SAMPLES, :8]
        is_pooled = (part == part[:, :1]).all() & (part[1:, 0] != part[:-1, 0]).any(1).all()
        if min(grad.shape[:2]) >= _SHORTEST:
            measure(self.at, "samples_pooled", is_pooled, grad.shape[1])


def _where_gradients_enter(call: FusedCall, incoming: Incoming, is_reverse: bool) -> Tensor:
    """`[timesteps, samples]`, true where a gradient comes into a layer from outside it."""
    layout = call.layout
    hits = torch.zeros(layout.rows, dtype=torch.float32, device=layout.device)
    if incoming.rows[0] is not None:
        hits += nonzero(incoming.rows[0], 1)
    for grad in incoming.final:
        if grad is not None:
            hits.index_add_(0, layout.final_rows(is_reverse), nonzero(grad, 1).to(hits.dtype))
    return layout.pad(hits > 0)
