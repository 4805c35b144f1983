"""Grouping a built-in's calls into segments, each of which is replayed as one layer."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from .._graph.builtin_call import BuiltinCall, CellCall, FusedCall
from .._graph.calls import CallGradients
from .._graph.sequences import Sequence
from .._replay.kernel import replay_of
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerGrads, LayerTape, Replay, joined_or_zeros, summed
from .._sites.site import Site
from .blocks import SignalBlock

_Reached: TypeAlias = tuple[BuiltinCall, CallGradients]


@dataclass(frozen=True, slots=True)
class CallSegment:
    """One call over many timesteps, or many consecutive calls of one timestep each."""

    site: Site
    calls: list[_Reached]
    sequence: Sequence
    first: int
    """Its first timestep in the sequence."""
    layout: Layout

    def replay(self) -> Replay:
        """Replays `chained_tape`. On a device, a single call's replay is reused within a pass."""
        if len(self.calls) > 1:
            return replay_of(self.chained_tape())
        call, gradients = self.calls[0]
        return call.replay(self.site.layer, gradients)

    def chained_tape(self) -> LayerTape:
        """Joins the calls in time, so that a gradient flows from each to the one before."""
        tapes = self._tapes()
        if len(tapes) == 1:
            return tapes[0]
        one, x, h = tapes[0], torch.cat([t.x for t in tapes]), torch.cat([t.h for t in tapes])
        return replace(one, layout=self.layout, x=x, h=h, gates=None)

    def parallel_replay(self) -> Replay:
        """Replays the calls side by side, as one timestep of a large batch."""
        if len(self.calls) == 1:
            return self.replay()
        tapes = self._tapes()
        one, x, h = tapes[0], torch.cat([t.x for t in tapes]), torch.cat([t.h for t in tapes])
        initial = [torch.cat(state) for state in zip(*(t.initial for t in tapes), strict=True)]
        layout = Layout([len(x)], None, x.device)
        return Replay(replace(one, layout=layout, x=x, initial=initial, h=h, gates=None))

    def _tapes(self) -> list[LayerTape]:
        return [call.tape(self.site.layer, gradients) for call, gradients in self.calls]

    def block(self, signal: str, values: Tensor, dtype: torch.dtype) -> SignalBlock:
        """A block of its timesteps. `values` are padded, and `dtype` is the layer's own."""
        where, layout = (self.site, signal, self.sequence, self.first), self.layout
        return SignalBlock(*where, values, layout.batch, layout.mask, dtype=dtype)

    def steered_scans(self) -> list[LayerGrads]:
        """The gradients that steering computed, if these calls have rules."""
        layer = self.site.layer
        return [each.scans[layer] for _, each in self.calls if layer in each.scans]

    def incoming(self) -> Incoming:
        """The gradients that entered the calls from outside."""
        each = [call.incoming(self.site.layer, gradients.grads) for call, gradients in self.calls]
        found = [incoming for incoming in each if incoming is not None]
        if len(found) == 1:
            return found[0]
        rows = map(joined_or_zeros, zip(*(incoming.rows for incoming in found), strict=True))
        finals = map(joined_or_zeros, zip(*(incoming.final for incoming in found), strict=True))
        states = list(map(summed, rows, finals))
        return Incoming(states, [None] * len(states), found[0].c_is_total)


def by_sequence(site: Site, calls: list[_Reached]) -> dict[Sequence, list[_Reached]]:
    """Groups by sequence, in order, the calls in which a gradient entered the site's layer."""
    sequences: dict[Sequence, list[_Reached]] = {}
    for pair in sorted(calls, key=lambda pair: pair[0].position.index):
        call, gradients = pair
        layer = site.layer // call.directions
        if isinstance(call, CellCall) or any(k == layer for k, _ in gradients.grads):
            sequences.setdefault(call.position.sequence, []).append(pair)
    return sequences


def segments_of(site: Site, calls: list[_Reached]) -> list[CallSegment]:
    """Groups the calls of one sequence, which must be in order, into segments."""

    def likeness(numbered: tuple[int, _Reached]) -> Hashable:
        number, (call, gradients) = numbered
        if isinstance(call, FusedCall) and (
            call.directions > 1 or call.layout.steps > 1 or not call.layout.dense
        ):
            return number  # it is a segment of its own
        x, gaps_before = call.layers[site.layer].x, call.position.index - number
        is_steered = site.layer in gradients.scans
        return gaps_before, call.weights, x.shape, x.dtype, call.c_is_total, is_steered

    segments = []
    for _, run in itertools.groupby(enumerate(calls), likeness):
        alike = [pair for _, pair in run]
        call = alike[0][0]
        if isinstance(call, FusedCall) and len(alike) == 1:
            layout = call.layout
        else:
            x = call.layers[0].x
            layout = Layout([x.shape[-2]] * len(alike), None, x.device)
        sequence, first, _ = site.locate(call.position)
        segments.append(CallSegment(site, alike, sequence, first, layout))
    return segments
