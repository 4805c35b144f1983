"""Replays one direction of one layer: its gates forwards in time, then its gradients backwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.private import untracked, without_autocast
from .arithmetic import steps_for
from .chunk import Acts, Chunk, Weights
from .families import Family
from .layout import Layout
from .lstm import LstmChunk

# On the CPU a chunk's states should fit the cache, yet its rows must be worth a matrix product.
_CHUNK_ELEMENTS, _CHUNK_ROWS = 1 << 15, 256


@contextmanager
def plain_maths() -> Iterator[None]:
    with torch.no_grad(), without_autocast(), untracked(), np.errstate(all="ignore"):
        yield


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(slots=True)
class LayerTape:
    """What a layer was given and what it returned. `x` and `h` are `[rows, features]`."""

    family: Family
    layout: Layout
    reverse: bool
    weights: Weights
    x: Tensor
    initial: list[Tensor]
    h: Tensor
    gates: Tensor | None = None
    """After their sigmoid or tanh, if the kernel's own may be had. They are checked before use."""


@dataclass(slots=True)
class Incoming:
    """The gradients that enter a layer. Any may be None."""

    rows: list[Tensor | None]
    """For each state, at every row."""
    final: list[Tensor | None]
    """For each state, after each sample's last step."""
    c_is_total: bool = False
    """What enters `c` already includes the path through the same step's `h`."""


class Replay:
    def __init__(self, tape: LayerTape) -> None:
        self.tape, layout = tape, tape.layout
        self.dtype = dtype = precise(torch.promote_types(tape.h.dtype, tape.weights[0].dtype))
        self.weights, self.x = tape.weights.cast(dtype), tape.x.detach().to(dtype)
        self.states = [tape.h.detach().to(dtype)]
        self.states += [self.x.new_empty((layout.rows, c.shape[-1])) for c in tape.initial[1:]]
        size = self.states[-1].shape[-1]
        most = max(_CHUNK_ROWS, _CHUNK_ELEMENTS // size) if self.x.is_cpu else layout.rows
        running = [state.to(dtype, copy=True) for state in tape.initial]
        self.chunks: list[Chunk] = []
        spans = layout.spans(most, tape.reverse)
        steps = steps_for(self.weights.weight_hh, layout.batch, layout.steps)
        for span in spans:
            states = [span.of(state) for state in self.states]
            initial = [state[: span.samples].clone() for state in running]
            self.chunks.append(
                tape.family.chunk(span, self.weights, steps, span.of(self.x), initial, states)
            )
            self.chunks[-1].rebuild(None if tape.gates is None else span.of(tape.gates))
            if span is not spans[-1]:
                for state, made in zip(running, states, strict=True):
                    state[: span.samples] = span.last(made)

    def backward(
        self, incoming: Incoming, acts: Acts | None = None, keep: bool = True
    ) -> "LayerGrads":
        """The scan. With `keep`, the chunks then hold the gradients of their gates."""
        grads = [torch.empty_like(s, memory_format=torch.contiguous_format) for s in self.states]
        carry = [state.new_zeros((self.tape.layout.batch, state.shape[-1])) for state in grads]
        for total, given in zip(carry, incoming.final, strict=True):
            if given is not None:
                total.copy_(given)
        c_enters = len(grads) > 1 and incoming.rows[1] is not None
        for chunk in reversed(self.chunks):
            span = chunk.span
            chunk.prepare()
            parts = [span.of(grad) for grad in grads]
            for part, given in zip(parts, incoming.rows, strict=True):
                if given is not None:
                    part.copy_(span.of(given))
                elif part is parts[0]:
                    part.zero_()
            if c_enters and incoming.c_is_total:
                _remove_path(chunk, *parts)
            present = [total[: span.samples] for total in carry]
            further = chunk.backward(parts, present, acts or {}, c_enters)
            for total, grad in zip(present, further, strict=True):
                total.copy_(grad)
            if not keep:
                del chunk.factors
        return LayerGrads(self, grads, carry)

    def remove_path_through_h(self, grads: list[Any]) -> None:
        for chunk in self.chunks:
            _remove_path(chunk, *map(chunk.span.of, grads))


def _remove_path(chunk: Chunk, dh: Tensor, dc: Tensor) -> None:
    assert isinstance(chunk, LstmChunk)
    chunk.remove_path_through_h(dh, dc)


@dataclass(slots=True)
class LayerGrads:
    """The gradients that a scan found."""

    replay: Replay
    states: list[Tensor]
    """The total gradient of each state, `[rows, features]`."""
    initial: list[Tensor]
    input: Tensor | None = None
    _rows: dict[str, Tensor] = field(default_factory=dict)

    def rows(self, name: str) -> Tensor:
        """`input_side`, `hidden_side`, `h_before` or `unprojected`, for all rows."""
        chunks = self.replay.chunks[:: -1 if self.replay.tape.reverse else 1]
        if name == "hidden_side" and chunks[0].sides_alike():
            name = "input_side"
        if name not in self._rows:
            parts = [getattr(chunk, name) for chunk in chunks]
            self._rows[name] = joined([(p() if callable(p) else p).flatten(0, 1) for p in parts])
        return self._rows[name]


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]
