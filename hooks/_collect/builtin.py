"""The signals of fused modules and built-in cells, by replay."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.private import readable
from .._replay.families import GRU, LSTM
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerGrads, LayerTape, Replay, joined
from .._replay.weights import factors, input_gradient
from .._sites import Site
from .._trace.builtin import FINAL_H, BuiltinCall
from .._trace.passes import Arrival
from .._trace.sequences import Sequence
from .pieces import Piece, Rows, Sink
from .reach import Reach
from .shares import add_products

Reached = tuple[BuiltinCall, Arrival]
_VALUES = {"h": "output", "c": "c"}
_SECOND_ORDER = (
    "a create_graph pass went through it, and the replay cannot follow second-order gradients"
)


@dataclass(slots=True)
class _Stretch:
    """Calls that are replayed as one: a call over many timesteps, or many calls of one."""

    site: Site
    calls: list[Reached]
    first: int
    layout: Layout

    def trace(self, chained: bool) -> LayerTape:
        """Unless `chained`, the calls stand side by side, as one timestep of one large batch."""
        traces = [call.trace(self.site.layer) for call, _ in self.calls]
        one = traces[0]
        if len(traces) == 1:
            return one
        x, h = torch.cat([t.x for t in traces]), torch.cat([t.h for t in traces])
        if chained:
            return LayerTape(one.family, self.layout, False, one.weights, x, one.initial, h)
        initial = [torch.cat(state) for state in zip(*(t.initial for t in traces), strict=True)]
        layout = Layout([len(x)], None, x.device)
        return LayerTape(one.family, layout, False, one.weights, x, initial, h)

    def incoming(self) -> Incoming:
        each = [call.incoming(self.site.layer, arrival.grads) for call, arrival in self.calls]
        found = [incoming for incoming in each if incoming is not None]
        if len(found) == 1:
            return found[0]
        states = []
        for k in range(len(found[0].rows)):
            grads = [_sum(incoming.rows[k], incoming.final[k]) for incoming in found]
            like = next((grad for grad in grads if grad is not None), None)
            zeros = None if like is None else torch.zeros_like(like)
            rows = [zeros if grad is None else grad for grad in grads]
            states.append(None if like is None else torch.cat(rows))  # type: ignore[arg-type]
        return Incoming(states, [None] * len(states), found[0].c_is_total)


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + b


def collect(
    sink: Sink,
    site: Site,
    calls: list[Reached],
    entering: Callable[[Sequence], Tensor | None],
) -> None:
    assert site.track.kind is not None
    wanted = [s for s in site.track.kind.signals(site.track.module()) if sink.wants(site, s)]
    layer = site.layer // calls[0][0].directions
    sequences: dict[Sequence, list[Reached]] = {}
    for call, arrival in sorted(calls, key=lambda pair: pair[0].place.index):
        if call.layers and (call.layout is None or any(k == layer for k, _ in arrival.grads)):
            sequences.setdefault(call.place.sequence, []).append((call, arrival))
    for sequence, reached in sequences.items():
        _sequence(sink, site, sequence, reached, wanted, entering)


def _sequence(
    sink: Sink,
    site: Site,
    sequence: Sequence,
    calls: list[Reached],
    wanted: list[str],
    entering: Callable[[Sequence], Tensor | None],
) -> None:
    assert site.track.kind is not None
    states, call = site.track.kind.states, calls[0][0]
    counts = entering(sequence) if sink.statistics and set(states) & set(wanted) else None
    frozen = call.frozen(site.layer)
    left = [signal for signal in wanted if signal not in frozen]
    if call.layout is None and not any(site.layer in arrival.flows for _, arrival in calls):
        for state in states if call.c_is_total else states[:1]:  # a cell's hooks saw these
            if state in left:
                left.remove(state)
                _hooked(sink, site, sequence, calls, state, counts)
    if left and any(arrival.second_order for _, arrival in calls):
        sink.miss(site, ",".join(left), _SECOND_ORDER)
        return
    reach = [signal for signal in left if signal.startswith("reach.")]
    left = [signal for signal in left if signal not in reach]
    if reach and not sequence.direct:
        reach = []  # the way between its calls is followed during the pass itself
    stretches = _stretches(site, calls) if left or reach else []
    carried = Reach(sink, site, sequence)
    for stretch in reversed(stretches):
        steered = [a.flows[site.layer] for _, a in stretch.calls if site.layer in a.flows]
        incoming, replay = stretch.incoming(), None
        if reach:
            replay = Replay(stretch.trace(chained=True))
            carried.advance(replay, incoming)
            if stretch is stretches[0]:
                carried.finish()  # before the rest takes its memory
        if not left:
            continue
        if not steered:
            if replay is None or len(stretch.calls) > 1:
                replay = Replay(stretch.trace(chained=False))
            steered = [replay.backward(incoming, keep=not set(left) <= set(states))]
        _emit(sink, stretch, sequence, steered, left, counts)


def _hooked(
    sink: Sink,
    site: Site,
    sequence: Sequence,
    calls: list[Reached],
    state: str,
    counts: Tensor | None,
) -> None:
    rows = Rows(sink, site, state, sequence, entering=lambda: counts)
    slot, finite = (0, FINAL_H + (state == "c")), sink.statistics and _stays_finite(calls)
    for call, arrival in calls:
        if (grad := arrival.grads.get(slot)) is not None:
            layer = call.layers[0]
            unneeded = finite or not sink.statistics
            rows.add(
                call.place.index, grad, None, None if unneeded else getattr(layer, _VALUES[state])
            )
    rows.flush(finite)


def _stays_finite(calls: list[Reached]) -> bool:
    """In a plain loop a non-finite state never recovers, so the last one tells of them all."""
    call = calls[-1][0]
    last = [value for value in (call.layers[0].output, call.layers[0].c) if value is not None]
    plain = call.place.sequence.direct and call.track.kind in (LSTM, GRU)
    return plain and all(readable(value) and bool(value.sum().isfinite()) for value in last)


def _stretches(site: Site, calls: list[Reached]) -> list[_Stretch]:
    def likeness(pair: Reached) -> object:
        call, arrival = pair
        if call.directions > 1 or (
            call.layout and (call.layout.steps > 1 or not call.layout.dense)
        ):
            return object()
        x = call.layers[site.layer].x
        return call.weights, x.shape, x.dtype, call.c_is_total, site.layer in arrival.flows

    stretches = []
    runs = itertools.groupby(
        enumerate(calls), lambda n: (n[1][0].place.index - n[0], likeness(n[1]))
    )
    for _, run in runs:
        alike = [pair for _, pair in run]
        call = alike[0][0]
        x = call.layers[0].x
        layout = call.layout if len(alike) == 1 else None
        layout = layout or Layout([x.shape[-2]] * len(alike), None, x.device)
        stretches.append(_Stretch(site, alike, site.locate(call.place)[1], layout))
    return stretches


def _emit(
    sink: Sink,
    stretch: _Stretch,
    sequence: Sequence,
    flows: list[LayerGrads],
    signals: list[str],
    counts: Tensor | None,
) -> None:
    site, layout, first = stretch.site, stretch.layout, stretch.first
    trace = flows[0].replay.tape
    kind, dtype = trace.family, trace.h.dtype

    def padded(rows: Callable[[LayerGrads], Tensor]) -> Tensor:
        return layout.pad(joined([*map(rows, flows)]))

    gates: tuple[Tensor, ...] = ()
    for signal in signals:
        state = None
        if signal.startswith("param."):
            pairs = [factors(flow, signal.removeprefix("param.")) for flow in flows]
            left, right = (
                None if part[0] is None else layout.pad(joined(part))
                for part in zip(*pairs, strict=True)
            )
            assert left is not None
            own = trace.weights.weight_ih.dtype
            add_products(
                sink, site, signal, sequence, first, left, right, layout.batch, layout.mask, own
            )
            continue
        if signal in kind.states:
            k = kind.states.index(signal)
            values = padded(lambda flow, k=k: flow.states[k])  # type: ignore[misc]
            if sink.statistics:
                state = padded(lambda flow, k=k: flow.replay.states[k])  # type: ignore[misc]
        elif signal == "input":
            values = padded(lambda f: input_gradient(f) if f.input is None else f.input)
        else:
            gates = gates or padded(lambda flow: flow.rows("input_side")).chunk(len(kind.gates), -1)
            values = gates[kind.gates.index(signal)]
        piece = Piece(site, signal, sequence, first, values, layout.batch, layout.mask, dtype=dtype)
        changes = [arrival.changed.get((site.layer, signal)) for _, arrival in stretch.calls]
        if all(changed is not None for changed in changes):
            piece.changed = layout.pad(joined(changes))  # type: ignore[arg-type]
        if state is not None:
            piece.state = state
            piece.entering = None if counts is None else counts[first : first + layout.steps]
        sink.add(piece)
