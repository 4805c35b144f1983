"""The signals of fused modules and built-in cells.

The state gradients of a cell come from hooks, and those of a fused layer from a backend if one can
read them. All other signals need a replay.
"""

import math

from torch import Tensor

from sidecar.terms.signals import is_gradient

from .._base.private import readable
from .._graph.builtin_call import FINAL_H, CellCall, FusedCall, direction_rows
from .._graph.sequences import Sequence
from .._graph.targets import Builtin
from .._replay.backends.interface import StateGradients, StateRequest
from .._replay.family import Family
from .._replay.scan import Incoming, Replay, as_delivered, joined
from .._replay.weights import factors, input_gradient
from .blocks import Row, SampleRows, ShareRows, SignalBlock
from .collector import Collector, Reached, SitePass
from .reach import Reach
from .segments import CallSegment, by_sequence, segments_of

SECOND_ORDER = (
    "a create_graph pass went through it, and the replay cannot follow second-order gradients"
)


class BuiltinSignals(Collector):
    """Gives every gradient signal of a built-in, so that they can share one replay."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        assert isinstance(at.site.target, Builtin)
        self._family: Family = at.site.target.family

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return isinstance(at.site.target, Builtin)

    def reduce(self, calls: Reached) -> None:
        site = self.at.site
        if not calls:
            return
        gradients = filter(is_gradient, self._family.signals(site.target.module))
        wanted = list(filter(self.at.wants, gradients))
        for weights in {call.weights for call, _ in calls} - {None}:
            weights.learn()
        for approximate in {each.approximate for _, each in calls} - {False}:
            self.at.sink.note_approximate(approximate)
        for sequence, reached in by_sequence(site, calls).items():
            self._reduce_sequence(sequence, reached, wanted)

    def _reduce_sequence(self, sequence: Sequence, calls: Reached, wanted: list[str]) -> None:
        at, states, call = self.at, self._family.states, calls[0][0]
        entering = None
        if not set(states).isdisjoint(wanted):
            entering = at.entering.of_builtin(at.site, sequence, calls)
        frozen = call.frozen_signals(at.site.layer)
        left = [signal for signal in wanted if signal not in frozen]
        if isinstance(call, CellCall) and not any(gradients.scans for _, gradients in calls):
            hooked = states if call.c_is_total else states[:1]
            for state in filter(left.__contains__, hooked):
                self._add_hooked(sequence, calls, state, entering)
            left = [signal for signal in left if signal not in hooked]
        if left and any(call in at.backward.second_order for call, _ in calls):
            at.miss(",".join(left), SECOND_ORDER)
            return
        # If other operations lie between the calls, `ReachThroughGraph` gives `reach`.
        wants_reach = sequence.direct and any(signal.startswith("reach.") for signal in left)
        left = [signal for signal in left if not signal.startswith("reach.")]
        if not (left or wants_reach):
            return
        segments, reach = segments_of(at.site, calls), Reach(at, sequence)
        for segment in reversed(segments):
            incoming, replay = segment.incoming(), None
            if wants_reach:
                replay = segment.replay()
                reach.advance(replay, incoming)
                if segment is segments[0]:
                    reach.finish()  # frees its memory before the other signals need theirs
            if left:
                _SegmentSignals(at, segment, self._family).add(left, incoming, replay, entering)

    def _add_hooked(
        self, sequence: Sequence, calls: Reached, state: str, entering: Tensor | None
    ) -> None:
        """Adds the gradient of a cell's state, which its hooks have kept."""
        at, k = self.at, self._family.states.index(state)
        rows = SampleRows(at.sink, at.site, state, sequence)
        is_finite = at.sink.statistics and self._stays_finite(calls[-1][0])
        needs_values, slot = at.sink.statistics and not is_finite, (0, FINAL_H + k)
        first, grads = calls[0][0].position.index, [each.grads.get(slot) for _, each in calls]
        has_no_gap = calls[-1][0].position.index - first + 1 == len(calls)
        if has_no_gap and not needs_values and rows.send_at_once(first, grads, entering, is_finite):
            return
        for call, gradients in calls:
            if (grad := gradients.grads.get(slot)) is not None:
                value = call.values[k] if needs_values else None
                rows.rows.append(Row(call.position.index, grad, None, value))
        rows.flush(entering, is_finite=is_finite)

    def _stays_finite(self, last: CellCall) -> bool:
        """In a plain loop a non-finite state never recovers, so the last one tells of them all."""
        if not (last.position.sequence.direct and self._family.nonfinite_persists):
            return False
        return all(readable(value) and bool(value.sum().isfinite()) for value in last.values)


class _SegmentSignals:
    """Computes the signals of one segment, and pads them into blocks in the caller's order."""

    def __init__(self, at: SitePass, segment: CallSegment, family: Family) -> None:
        self._at, self._segment, self._family = at, segment, family
        self._scans = segment.steered_scans()
        self._is_steered = bool(self._scans)
        call = segment.calls[0][0]
        self._dtype = call.layers[at.site.layer // call.directions].output.dtype

    def add(
        self, signals: list[str], incoming: Incoming, made: Replay | None, entering: Tensor | None
    ) -> None:
        """Gives the signals to the sink. `made` is the segment's `replay`, if `reach` made it."""
        states, gates, sink = self._family.states, self._family.gates, self._at.sink
        found = self._backward(incoming, made, only_states=set(signals) <= set(states))
        by_gate: tuple[Tensor, ...] = ()
        for signal in signals:
            if signal in states:
                self._add_state(signal, found, entering)
            elif signal == "input":
                sink.add(self._block(signal, self._pad([*map(input_gradient, self._scans)])))
            elif signal in gates:
                if not by_gate:
                    all_gates = self._pad([scan.input_side for scan in self._scans])
                    by_gate = all_gates.chunk(len(gates), -1)
                sink.add(self._block(signal, by_gate[gates.index(signal)]))
            else:
                self._add_share(signal)

    def _backward(
        self, incoming: Incoming, made: Replay | None, only_states: bool
    ) -> list[StateGradients]:
        """Returns the state gradients. If other signals are wanted, it also fills in `_scans`."""
        segment = self._segment
        if not self._is_steered:
            is_one_call = len(segment.calls) == 1
            if is_one_call and only_states and isinstance(segment.calls[0][0], FusedCall):
                return [_read_by_backend(segment, incoming, made)]
            replay = made if made and is_one_call else segment.parallel_replay()
            self._scans = [replay.backward(incoming, keep=not only_states)]
        return [StateGradients(scan.states, scan.replay.states) for scan in self._scans]

    def _add_state(self, signal: str, found: list[StateGradients], entering: Tensor | None) -> None:
        k = self._family.states.index(signal)
        block = self._block(signal, self._pad([each.grads[k] for each in found]))
        if self._at.sink.statistics:
            values = [each.values[k] for each in found if each.values is not None]
            block.state = self._pad(values) if values else block.values[:, :0]
            if entering is not None:
                block.entering = entering[block.first : block.first + len(block.values)]
        self._at.sink.add(block)

    def _add_share(self, signal: str) -> None:
        """Adds each timestep's share of one weight's gradient."""
        segment, layout = self._segment, self._segment.layout
        pairs = [factors(scan, signal.removeprefix("param.")) for scan in self._scans]
        left = self._delivered(self._pad([left for left, _ in pairs]))
        rights = [right for _, right in pairs if right is not None]
        right = self._pad(rights) if rights else None
        dtype = self._scans[0].replay.tape.weights.weight_ih.dtype
        rows = ShareRows(self._at.sink, segment.site, signal, segment.sequence)
        rows.send_products(segment.first, left, right, layout.batch, layout.mask, dtype)

    def _delivered(self, grad: Tensor) -> Tensor:
        """Under rules the replay is the backward pass, so its precision is the real one."""
        return grad if self._is_steered else as_delivered(grad, self._dtype)

    def _pad(self, parts: list[Tensor]) -> Tensor:
        return self._segment.layout.pad(joined(parts))

    def _block(self, signal: str, values: Tensor) -> SignalBlock:
        segment = self._segment
        block = segment.block(signal, self._delivered(values), self._dtype)
        changes = [each.changed.get((segment.site.layer, signal)) for _, each in segment.calls]
        if all(changed is not None for changed in changes):
            block.changed = self._pad(changes)  # type: ignore[arg-type]
        return block


def _read_by_backend(
    segment: CallSegment, incoming: Incoming, made: Replay | None
) -> StateGradients:
    """The state gradients of a segment of one fused call. `made` is its replay, if there is one."""
    (call, gradients), site = segment.calls[0], segment.site.layer
    if gradients.unstacked and site in gradients.unstacked:
        return gradients.unstacked[site]
    layer, direction = call.layers[site // call.directions], site % call.directions
    h = direction_rows(layer.output, direction, call.directions)
    is_finite = False
    if call.target.family.nonfinite_persists and readable(h):
        telling = [h, *layer.initial[1:]]  # only an infinite initial c leaves no trace in h
        if segment.layout.dense:
            telling[0] = h[: segment.layout.batch] if direction else h[-segment.layout.batch :]
        is_finite = all(math.isfinite(tensor.sum()) for tensor in telling)
    replay = segment.replay if made is None else lambda: made
    request = StateRequest(direction, gradients.task, incoming, h, is_finite, replay)
    found = None if layer.reader is None else layer.reader.read(request)
    return found or request.replayed()
