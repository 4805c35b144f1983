"""The signals of fused modules and built-in cells.

A cell's hooks see its states. A fused layer's come from the best backend. All others need a replay.
"""

import math

from torch import Tensor

from sidecar.terms.signals import is_gradient

from .._base.private import readable
from .._graph.builtin_call import FINAL_H, CellCall, FusedCall, direction_rows
from .._graph.sequences import Sequence
from .._graph.targets import Builtin
from .._replay.backends.interface import StateGradients, StateRequest
from .._replay.backends.registry import state_gradients
from .._replay.families import Family
from .._replay.scan import Incoming, Replay, plain_maths
from .blocks import Row, SampleRows
from .collector import Collector, Reached, SitePass
from .reach import Reach
from .segment_blocks import SegmentBlocks
from .segments import CallSegment, by_sequence, segments_of

SECOND_ORDER = (
    "a create_graph pass went through it, and the replay cannot follow second-order gradients"
)


class BuiltinSignals(Collector):
    """Gives every group of a built-in, as they share one replay."""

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
        plain_maths(self._reduce_sequences, calls, wanted)

    def _reduce_sequences(self, calls: Reached, wanted: list[str]) -> None:
        for sequence, reached in by_sequence(self.at.site, calls).items():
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
        # If the way between the calls is not direct, `ReachThroughGraph` follows it.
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
                    reach.finish()  # before the rest takes its memory
            if left:
                self._add_segment(segment, incoming, replay, left, entering)

    def _add_hooked(
        self, sequence: Sequence, calls: Reached, state: str, entering: Tensor | None
    ) -> None:
        """A cell's state, as its hooks saw it."""
        at, k = self.at, self._family.states.index(state)
        rows = SampleRows(at.sink, at.site, state, sequence, lambda: entering)
        is_finite = at.sink.statistics and self._stays_finite(calls[-1][0])
        needs_values, slot = at.sink.statistics and not is_finite, (0, FINAL_H + k)
        first, grads = calls[0][0].position.index, [each.grads.get(slot) for _, each in calls]
        has_no_gap = calls[-1][0].position.index - first + 1 == len(calls)
        if has_no_gap and not needs_values and rows.flush_alike(first, grads, is_finite):
            return
        for call, gradients in calls:
            if (grad := gradients.grads.get(slot)) is not None:
                value = call.values[k] if needs_values else None
                rows.rows.append(Row(call.position.index, grad, None, value))
        rows.flush(is_finite)

    def _stays_finite(self, last: CellCall) -> bool:
        """In a plain loop a non-finite state never recovers, so the last one tells of them all."""
        if not (last.position.sequence.direct and self._family.nonfinite_persists):
            return False
        return all(readable(value) and bool(value.sum().isfinite()) for value in last.values)

    def _add_segment(
        self,
        segment: CallSegment,
        incoming: Incoming,
        chained: Replay | None,
        signals: list[str],
        entering: Tensor | None,
    ) -> None:
        """`chained` is a replay that has been made already, for `reach`."""
        states, scans = self._family.states, segment.steered_scans()
        only_states = set(signals) <= set(states)
        call = segment.calls[0][0]
        is_one_call = len(segment.calls) == 1
        if isinstance(call, FusedCall) and only_states and is_one_call and not scans:
            found = [_read_by_backend(segment, incoming, chained)]
        else:
            if not scans:
                if is_one_call:
                    replay = chained or segment.replay()
                else:
                    replay = Replay(segment.parallel_tape())
                scans = [replay.backward(incoming, keep=not only_states)]
            found = [StateGradients(scan.states, scan.replay.states) for scan in scans]
        blocks = SegmentBlocks(self.at, segment, self._family, scans)
        for signal in signals:
            if signal in states:
                blocks.add_state(signal, found, entering)
            elif signal == "input":
                blocks.add_input()
            elif signal in self._family.gates:
                blocks.add_gate(signal)
            else:
                blocks.add_share(signal)


def _read_by_backend(
    segment: CallSegment, incoming: Incoming, made: Replay | None
) -> StateGradients:
    """The state gradients of a segment of one fused call. `made` is its replay, if there is one."""
    (call, gradients), site = segment.calls[0], segment.site.layer
    if (known := call.known_states(site, gradients)) is not None:
        return known
    layer, direction = call.layers[site // call.directions], site % call.directions
    h = direction_rows(layer.output, direction, call.directions)
    is_finite = False
    if call.target.family.nonfinite_persists and readable(h):
        telling = [h, *layer.initial[1:]]  # only an infinite initial c leaves no trace in h
        if segment.layout.dense:
            telling[0] = h[: segment.layout.batch] if direction else h[-segment.layout.batch :]
        is_finite = all(math.isfinite(tensor.sum()) for tensor in telling)

    def replay() -> Replay:
        return made or segment.replay()

    request = StateRequest(direction, gradients.task, incoming, h, is_finite, replay)
    return state_gradients(layer.reader, request)
