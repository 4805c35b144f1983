"""Finds which site's state was the first to be non-finite, in a forward pass with no backward."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sidecar.protocol.record import COLUMNS

from .._graph.builtin_call import FINAL_H, CellCall, FusedCall, direction_rows
from .._graph.calls import Call, CallGradients
from .._graph.module_call import ModuleCall
from .._graph.node_hooks import receivers_of
from .._graph.nodes import walk
from .._graph.stack_call import StackCall
from .._graph.targets import Target
from .._intercept.call_log import logged_calls_at
from .._recording.payload import StatsSink
from .._signals.blocks import RowsBySignal, SampleRows, SignalBlock
from .._sites.site import Site

_COUNT, _SAMPLE = COLUMNS.index("forward_nonfinite"), COLUMNS.index("forward_sample")


class ForwardStates(StatsSink):
    """The statistics of a step that has only forward states. Its gradients have no elements."""

    def add(self, block: SignalBlock) -> None:
        block.values = block.values.unsqueeze(-1).flatten(2)[..., :0]
        super().add(block)

    def collect(self, sites: list[Site], outputs: list[Tensor]) -> None:
        """Adds the states of the sites' calls, which it finds in the graph of `outputs`."""
        calls: dict[Target, dict[Call, None]] = {site.target: {} for site in sites}
        nodes = walk(output.grad_fn for output in outputs)
        traced = [call for node in nodes for call, _, _ in receivers_of(node)]
        for call in (*traced, *logged_calls_at(nodes)):
            if call.target in calls and call not in calls[call.target]:
                if isinstance(call, StackCall) and call.layers:
                    call.rebuild_layers(CallGradients(is_recorded=False))
                calls[call.target][call] = None
        for site in sites:
            found = RowsBySignal(SampleRows, self, site)
            for call in calls[site.target]:
                timesteps = site.locate(call.position)
                if isinstance(call, FusedCall) and call.layers:
                    self.add(_fused_block(site, call))
                for signal, state in _states(site, call):
                    found[timesteps.sequence, signal].add(timesteps, state, None, state)
            for rows in found.values():
                rows.flush()

    def first_bad(self) -> dict[str, object] | None:
        """The site, timestep and sample of the first non-finite state. For CPU tensors only."""
        for block, sequence in self.numbered():
            if bad := (block.values[:, _COUNT] > 0).nonzero().flatten().tolist():
                row = bad[-1] if block.site.reverse else bad[0]
                where = {"site": block.site.name, "signal": block.signal, "sequence": sequence}
                return {**where, "t": block.first + row, "sample": int(block.values[row, _SAMPLE])}
        return None


def _states(site: Site, call: Call) -> Iterator[tuple[str, Tensor]]:
    if call.position.summaries is not None:
        for slot, summary in call.position.summaries.items():
            if summary.nonfinite is not None:  # only which samples are affected is known
                marks = torch.where(summary.nonfinite[:, None] > 0, torch.nan, 0.0)
                if isinstance(call, CellCall):
                    yield "hc"[slot[1] - FINAL_H], marks
                else:
                    yield site.names.name("output", slot), marks
    elif isinstance(call, CellCall):
        yield from zip(call.target.family.states, call.values, strict=False)
    elif isinstance(call, ModuleCall):
        yield from ((site.names.name("output", path), each) for path, each in call.values.items())


def _fused_block(site: Site, call: FusedCall) -> SignalBlock:
    layer, direction = divmod(site.layer, call.directions)
    layout, (sequence, first, _) = call.layout, site.locate(call.position)
    h = layout.pad(direction_rows(call.layers[layer].output, direction, call.directions))
    return SignalBlock(site, "h", sequence, first, h, layout.batch, layout.mask, state=h)
