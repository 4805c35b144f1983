"""Catches a forward pass with a non-finite output, as the script may then skip backward.

`ForwardMonitor` checks the model's outputs. `add_forward_states` then finds which site's state
went bad first, from the graph alone.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidecar.protocol.record import COLUMNS

from .._graph.builtin_call import FINAL_H, CellCall, FusedCall, direction_rows
from .._graph.calls import Call, CallGradients
from .._graph.module_call import ModuleCall
from .._graph.node_hooks import receivers_of
from .._graph.nodes import walk
from .._graph.sequences import Sequence
from .._graph.stack_call import StackCall
from .._graph.targets import Target
from .._intercept.call_log import logged_calls_at
from .._recording.copy_queue import CopyQueue
from .._recording.payload import StatsSink
from .._recording.schedule import StepNumber
from .._signals.blocks import SampleRows, SignalBlock
from .._sites.site import Site
from .boundary import BoundaryCall, is_bad_peak

_COUNT, _SAMPLE = COLUMNS.index("forward_nonfinite"), COLUMNS.index("forward_sample")


@dataclass(frozen=True, slots=True)
class BadForward:
    """An outermost call with a NaN or +inf in its output."""

    number: StepNumber
    """The number that its step would have had."""
    call: BoundaryCall
    states: StatsSink | None
    """The statistics of the sites' forward states. None if they were not taken."""
    graph: "weakref.ref[Any] | None"
    """A weak reference that is alive while backward could still reach the call."""

    def may_be_reached(self) -> bool:
        """Whether its graph is still alive."""
        return self.graph is not None and self.graph() is not None


class ForwardMonitor:
    """Checks each model output: at once on the CPU, and on a GPU only if backward skips it."""

    def __init__(
        self,
        copy_queue: CopyQueue,
        reduce_states: Callable[[list[Tensor]], StatsSink | None],
        on_bad: Callable[[BadForward], None],
    ) -> None:
        self._copy_queue, self._reduce_states, self._on_bad = copy_queue, reduce_states, on_bad
        self.on_device: dict[weakref.ref[Any], tuple[StepNumber, BoundaryCall]] = {}
        self._dead: list[weakref.ref[Any]] = []

    def note(
        self, number: StepNumber, call: BoundaryCall, outputs: list[Tensor], graph: Any
    ) -> None:
        """Takes a call that has just returned. `graph` dies with the call's graph."""
        if not all(peak.is_cpu for peak in call.peaks):
            self.check_dead()
            self.on_device[weakref.ref(graph, self._dead.append)] = number, call
        elif any(map(is_bad_peak, call.peaks)):
            self._on_bad(BadForward(number, call, self._reduce_states(outputs), weakref.ref(graph)))

    def check_dead(self) -> None:
        """Checks the calls whose graph was freed with no backward pass."""
        while self._dead:
            self._check(self._dead.pop(0))

    def check_all(self) -> None:
        """Checks every call that is left, at the end of an update or of the run."""
        for graph in list(self.on_device):
            self._check(graph)
        self._dead.clear()

    def _check(self, graph: "weakref.ref[Any]") -> None:
        number, call = self.on_device.pop(graph, (None, None))
        if number is not None and call is not None and not call.is_reached:
            self._copy_queue.read(call.peaks, partial(self._judge, number, call))

    def _judge(self, number: StepNumber, call: BoundaryCall, peaks: list[Tensor]) -> None:
        if any(map(is_bad_peak, peaks)):
            self._on_bad(BadForward(number, call, None, None))


def add_forward_states(sink: StatsSink, sites: list[Site], outputs: list[Tensor]) -> None:
    """Adds the sites' forward states behind `outputs` to the sink, with empty gradients."""
    calls: dict[Target, dict[Call, None]] = {site.target: {} for site in sites}
    nodes = walk(output.grad_fn for output in outputs)
    for call in (
        *(port[0] for node in nodes for port in receivers_of(node)),
        *logged_calls_at(nodes),
    ):
        if (
            isinstance(call, StackCall)
            and call.layers
            and call not in calls.get(call.target, [call])
        ):
            call.rebuild_layers(CallGradients(is_recorded=False))
        calls.get(call.target, {})[call] = None
    for site in sites:
        streams: dict[tuple[Sequence, str], SampleRows] = {}
        for call in calls[site.target]:
            timesteps = site.locate(call.position)
            if isinstance(call, FusedCall) and call.layers:
                sink.add(_fused_block(site, call))
            for signal, state in _states(site, call):
                key = timesteps.sequence, signal
                if key not in streams:
                    streams[key] = SampleRows(_WithoutGradient(sink), site, signal, key[0])
                streams[key].add(timesteps, state, None, state)
        for rows in streams.values():
            rows.flush()


def _states(site: Site, call: Call) -> Iterator[tuple[str, Tensor]]:
    if call.position.summaries is not None:
        for slot, summary in call.position.summaries.items():
            if summary.nonfinite is not None:  # only which samples are affected is known
                marks = torch.where(summary.nonfinite[:, None] > 0, torch.nan, 0.0)
                is_cell = isinstance(call, CellCall)
                yield (
                    ("hc"[slot[1] - FINAL_H] if is_cell else site.names.name("output", slot)),
                    marks,
                )
    elif isinstance(call, CellCall):
        yield from zip(call.target.family.states, call.values, strict=False)
    elif isinstance(call, ModuleCall):
        yield from ((site.names.name("output", path), each) for path, each in call.values.items())


def _fused_block(site: Site, call: FusedCall) -> SignalBlock:
    layer, direction = divmod(site.layer, call.directions)
    layout, (sequence, first, _) = call.layout, site.locate(call.position)
    h = layout.pad(direction_rows(call.layers[layer].output, direction, call.directions))
    return SignalBlock(site, "h", sequence, first, h[..., :0], layout.batch, layout.mask, state=h)


class _WithoutGradient:
    """A sink that passes on only a block's forward values."""

    statistics, entering = True, False

    def __init__(self, sink: StatsSink) -> None:
        self._sink, self.miss, self.note_approximate = sink, sink.miss, sink.note_approximate

    def add(self, block: SignalBlock) -> None:
        block.values = block.values.unsqueeze(-1).flatten(2)[..., :0]
        self._sink.add(block)


def first_bad_state(sink: StatsSink) -> dict[str, object] | None:
    """The site, timestep and sample of the first non-finite state. For CPU tensors only."""
    for block, sequence, kept in sink.numbered():
        bad = (kept.rows[:, _COUNT] > 0).nonzero().flatten().tolist()
        if bad:
            row = bad[-1] if block.site.reverse else bad[0]
            where = {"site": block.site.name, "signal": block.signal, "sequence": sequence}
            return {**where, "t": block.first + row, "sample": int(kept.rows[row, _SAMPLE])}
    return None
