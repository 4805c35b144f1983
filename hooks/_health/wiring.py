"""Measures that show mistakes in how a site is wired into its model.

They come from where gradients enter a site. docs/findings.md lists them.
"""

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._graph.backward import Graph
from .._graph.builtin_call import BuiltinCall, FusedCall, direction_rows
from .._graph.calls import Call
from .._graph.module_call import ModuleCall
from .._graph.targets import Cell, CustomModule, Fused
from .._replay.scan import Incoming
from .._signals.collector import Collector, Reached, SitePass
from .._signals.entering import Entering
from .guard import guarded
from .measures import measure
from .trajectory import MOST_TIMESTEPS
from .wiring_axes import AxisSigns
from .wiring_padding import MOST_SAMPLES, Extent, measure_padding, narrowed

_SHORTEST = 3
_MOST_STACKED = 1 << 20


class WiringMeasures(Collector):
    """Looks at the longest sequence of a site. Of a fused stack, it looks at the top layer."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._entering = Entering(at.site, at.backward, is_wanted=True)
        self._axes = AxisSigns(at)

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Fused):
            directions = 2 if target.module.bidirectional else 1
            return bool(at.site.layer // directions == target.module.num_layers - 1)
        return isinstance(target, Cell | CustomModule) and at.site.time_dim is None

    def attach(self, graph: Graph) -> None:
        self._axes.attach(graph)

    def reduce(self, calls: Reached) -> None:
        if calls:
            with guarded(self.at):
                self._measure(calls)

    def _measure(self, calls: Reached) -> None:
        site = self.at.site
        sequences = {call.position.sequence for call, _ in calls}
        longest = max(sequences, key=lambda each: (each.length(site.time_dim), each.serial))
        own = [pair for pair in calls if pair[0].position.sequence is longest]
        own.sort(key=lambda pair: pair[0].position.index)
        call, gradients = own[-1]
        if isinstance(call, FusedCall) and len(longest.shapes) == 1:
            incoming = call.incoming(site.layer, gradients.grads)
            if incoming is not None and call.layers:
                self._measure_fused(call, incoming)
        elif _SHORTEST <= len(longest.shapes) == longest.length(site.time_dim):
            sizes = self._entering.by_sample(longest, _largest)
            if sizes is not None:
                self._measure_loop([call for call, _ in own], sizes)

    def _measure_fused(self, call: FusedCall, incoming: Incoming) -> None:
        at, layout = self.at, call.layout
        direction = at.site.layer % call.directions
        is_reverse = bool(direction)
        sizes = _entering_sizes(call, incoming, is_reverse)
        enters = sizes != 0
        live = enters.any(0)
        if layout.dense and incoming.rows[0] is not None:
            outputs = direction_rows(call.layers[-1].output, direction, call.directions)
            self._axes.measure_indexed(enters)
            self._axes.measure_pooled(layout.pad(incoming.rows[0]), layout.pad(outputs))
        if layout.steps < _SHORTEST:
            return
        if layout.mask is None:
            extent = Extent.of_inputs(narrowed(layout.pad(call.layers[0].x.flatten(0, -2))))
            measure_padding(at, extent, sizes[:, :MOST_SAMPLES], is_reverse)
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

    def _measure_loop(self, calls: list[Call], sizes: Tensor) -> None:
        """`calls` are the reached ones of a sequence, in order, and each is one timestep."""
        enters = sizes != 0
        self._axes.measure_indexed(enters)
        if not self.at.backward.retains_graph:  # or each timestep may have a pass of its own
            is_first_only = enters[0].any() & ~enters[1:].any()
            measure(self.at, "read_at_start", is_first_only, enters.shape[1])
        if len(calls) < len(sizes):
            return
        # A custom cell's first call does not know which of its arguments is the state.
        calls = calls[1:][-MOST_TIMESTEPS:]
        try:
            inputs = [self._input_of(call) for call in calls]
        except NoSuchAxis:
            return
        if len({x.shape for x in inputs}) == 1 and len(inputs[0]) == enters.shape[1]:
            if inputs[0].numel() * len(inputs) <= _MOST_STACKED:
                x = narrowed(torch.stack(inputs))
            else:
                x = torch.stack([narrowed(each) for each in inputs])
            first = len(sizes) - len(calls)
            start, end = Extent.of_inputs(x)
            extent = Extent(start + first, end + first)
            measure_padding(self.at, extent, sizes[:, :MOST_SAMPLES], is_reverse=False)

    def _input_of(self, call: Call) -> Tensor:
        """One timestep's input, as `[samples, features]`."""
        if isinstance(call, BuiltinCall) and call.layers:
            return call.layers[0].x.flatten(0, -2)
        fed = call.fed if isinstance(call, ModuleCall) else None
        if fed is None or fed.layout is not torch.strided or fed.is_nested or not fed.numel():
            raise NoSuchAxis
        if fed.dim() == 1 and not fed.is_floating_point():  # a token for each sample
            return fed[:, None]
        return batched(fed[None], None, self.at.site.batch_dim)[0].unsqueeze(-1).flatten(1)


def _entering_sizes(call: FusedCall, incoming: Incoming, is_reverse: bool) -> Tensor:
    """`[timesteps, samples]`: the size of the gradient that comes into a layer from outside it."""
    layout = call.layout
    sizes = torch.zeros(layout.rows, dtype=torch.float32, device=layout.device)
    if incoming.rows[0] is not None:
        sizes += _largest(incoming.rows[0], 1)
    for grad in incoming.final:
        if grad is not None:
            sizes.index_add_(0, layout.final_rows(is_reverse), _largest(grad, 1))
    return layout.pad(sizes)


def _largest(grads: Tensor, lead: int) -> Tensor:
    """The greatest magnitude past the first `lead` axes, in float32."""
    flat = grads.unsqueeze(-1).flatten(lead)
    if flat.is_complex():
        flat = flat.abs()
    return torch.maximum(flat.amax(-1), -flat.amin(-1)).to(torch.float32)
