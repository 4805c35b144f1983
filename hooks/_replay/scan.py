"""Replays one direction of one layer: its states forwards in time, then its gradients backwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._base.private import untracked, without_autocast
from .family import Chunk, Family, GateGrads, Weights
from .layout import Layout
from .timestep import GradientHooks, choose_ops

# On the CPU a chunk's states should fit the cache, yet its rows must be worth a matrix product.
_CHUNK_ELEMENTS = 1 << 15
_CHUNK_ROWS = 256
# On a device each chunk costs launches, so only the memory of its intermediates limits it.
_DEVICE_CHUNK_ELEMENTS = 1 << 22

_T = TypeVar("_T")


def plain_maths(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a function with autograd, autocast and numpy's warnings off. A replay runs under it.

    As a context manager, a signal handler's exception could leave it open. Torch's guards would
    then put their state back when they are collected, and turn autograd off in the script.
    """
    with torch.no_grad(), without_autocast(), untracked(), np.errstate(all="ignore"):
        return function(*args)


def precise(dtype: torch.dtype) -> torch.dtype:
    """The type in which to compute on values of `dtype`: float32 or wider."""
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
    """The kernel's own gates after their activations, if it kept them. They are checked first."""
    backward_weights: Weights | None = None
    """The weights as the backward pass finds them, if they were changed through `.data` since.

    Like autograd, we then take the gates from `weights`, and multiply gradients by these.
    """


@dataclass(slots=True)
class Incoming:
    """The gradients that enter a layer from outside. Any may be None."""

    rows: list[Tensor | None]
    """For each state, at every row."""
    final: list[Tensor | None]
    """For each state, after each sample's last timestep."""
    c_is_total: bool = False
    """True if what enters `c` already includes the path through the same timestep's `h`."""


class Replay:
    """A layer's forward pass, rebuilt from its tape. It can be backpropagated many times."""

    def __init__(self, tape: LayerTape) -> None:
        self.tape = tape
        self.dtype = precise(torch.promote_types(tape.h.dtype, tape.weights.weight_ih.dtype))
        self.weights = tape.weights.cast(self.dtype)
        self.backward_weights = self.weights
        if tape.backward_weights is not None:
            self.backward_weights = tape.backward_weights.cast(self.dtype)
        self.x = tape.x.detach().to(self.dtype)
        self.states = [tape.h.detach().to(self.dtype)]
        """Each state, `[rows, features]`. The chunks fill in those after `h`."""
        for initial in tape.initial[1:]:
            self.states.append(self.x.new_empty((tape.layout.rows, initial.shape[-1])))
        self.chunks = self._make_chunks()
        """In the order of the forward pass."""

    def _make_chunks(self) -> list[Chunk]:
        """Makes the chunks in turn, since each starts from the states that the one before left."""
        tape, layout = self.tape, self.tape.layout
        most_elements = _CHUNK_ELEMENTS if self.x.is_cpu else _DEVICE_CHUNK_ELEMENTS
        most_rows = max(_CHUNK_ROWS, most_elements // self.states[-1].shape[-1])
        slices = layout.slices(most_rows, tape.reverse)
        weights = self.backward_weights
        ops = choose_ops(weights.weight_hh, weights.weight_hr, layout.batch, layout.steps)
        latest = [state.to(self.dtype, copy=True) for state in tape.initial]
        chunks = []
        for time in slices:
            x = time.of(self.x)
            states = [time.of(state) for state in self.states]
            initial = [state[: time.samples].clone() for state in latest]
            gates = None
            if tape.gates is not None:
                gates = time.of(tape.gates)
            chunks.append(tape.family.chunk(time, self.weights, ops, x, initial, states, gates))
            if time is not slices[-1]:
                for state, made in zip(latest, states, strict=True):
                    state[: time.samples] = time.last(made)
        return chunks

    def backward(
        self, incoming: Incoming, hooks: GradientHooks | None = None, keep: bool = True
    ) -> "LayerGrads":
        """Backpropagates `incoming` through time, with `hooks` changing gradients on the way.

        Without `keep`, the gradients of the gates are freed chunk by chunk, and the result has only
        those of the states.
        """
        grads = [torch.empty_like(s, memory_format=torch.contiguous_format) for s in self.states]
        carry = [grad.new_zeros((self.tape.layout.batch, grad.shape[-1])) for grad in grads]
        for total, final in zip(carry, incoming.final, strict=True):
            if final is not None:
                total.copy_(final)
        kept = []
        for chunk in reversed(self.chunks):
            kept.append(backward_chunk(chunk, incoming, grads, carry, hooks or {}))
            if not keep:
                kept.clear()
        return LayerGrads(self, grads, carry, gates=kept[::-1])

    def rows(self, parts: Sequence[Any]) -> Tensor:
        """Joins one `[steps, samples, features]` tensor of each chunk into `[rows, features]`."""
        in_time_order = parts[::-1] if self.tape.reverse else parts
        return joined([part.flatten(0, 1) for part in in_time_order])

    def gate_values(self) -> list[Tensor]:
        """Each gate after its activation, `[rows, features]`."""
        by_gate = zip(*(chunk.gate_values() for chunk in self.chunks), strict=True)
        return [self.rows(parts) for parts in by_gate]

    def entering_rows(self, incoming: Incoming) -> list[Tensor | None]:
        """What enters each state at each row, with the gradient of its final value added in."""
        rows = [None if grad is None else grad.to(self.dtype) for grad in incoming.rows]
        for k, (grad, final) in enumerate(zip(rows, incoming.final, strict=True)):
            if final is not None:
                total = torch.zeros_like(self.states[k]) if grad is None else grad
                final_rows = self.tape.layout.final_rows(self.tape.reverse)
                rows[k] = total.index_add(0, final_rows, final.to(total))
        return rows

    def remove_path_through_h(self, dh: Tensor, dc: Tensor) -> None:
        """Turns the total gradient of `c` into what enters it directly, in place."""
        for chunk in self.chunks:
            chunk.time.of(dc).sub_(chunk.path_through_h(chunk.time.of(dh)))


def backward_chunk(
    chunk: Chunk, incoming: Incoming, grads: list[Tensor], carry: list[Tensor], hooks: GradientHooks
) -> GateGrads:
    """Fills in the chunk's rows of `grads`, and moves `carry` back to before the chunk."""
    time = chunk.time
    own_grads = [time.of(grad) for grad in grads]
    for grad, entering in zip(own_grads, incoming.rows, strict=True):
        if entering is not None:
            grad.copy_(time.of(entering))
    if incoming.rows[0] is None:
        own_grads[0].zero_()
    c_enters = len(grads) > 1 and incoming.rows[1] is not None
    if c_enters and incoming.c_is_total:
        own_grads[1].sub_(chunk.path_through_h(own_grads[0]))
    own_carry = [total[: time.samples] for total in carry]
    gate_grads, initial_grads = chunk.backward(own_grads, own_carry, hooks, c_enters)
    for total, grad in zip(own_carry, initial_grads, strict=True):
        total.copy_(grad)
    return gate_grads


@dataclass
class LayerGrads:
    """The gradients that one backward scan found."""

    replay: Replay
    states: list[Tensor]
    """The total gradient of each state, `[rows, features]`."""
    initial: list[Tensor]
    """The gradient of each initial state, `[batch, features]`."""
    input: Tensor | None = None
    """The gradient of the input, if it is known already. Under rules, it is that after them."""
    gates: list[GateGrads] = field(default_factory=list)
    """For each of `replay.chunks`. Empty unless the scan was told to keep them."""

    def by_chunk(self) -> list[tuple[Chunk, GateGrads]]:
        """Each chunk with the gradients of its gates, in the order of the forward pass."""
        return list(zip(self.replay.chunks, self.gates, strict=True))

    @cached_property
    def input_side(self) -> Tensor:
        """`GateGrads.input_side` of all timesteps, as `[rows, features]`."""
        return self.replay.rows([gates.input_side() for gates in self.gates])

    @cached_property
    def hidden_side(self) -> Tensor:
        """`GateGrads.hidden_side` of all timesteps, as `[rows, features]`."""
        if self.gates[0].sides_alike:
            return self.input_side
        return self.replay.rows([gates.hidden_side() for gates in self.gates])


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts))


def summed(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The sum of two gradients, of which a missing one is zero."""
    if a is None:
        return b
    return a if b is None else a + b


def joined_or_zeros(grads: Sequence[Tensor | None], axis: int = 0) -> Any:
    """Gradients of one shape end to end, with zeros for the missing. None if all are missing."""
    like = next((grad for grad in grads if grad is not None), None)
    if like is None:
        return None
    zeros = torch.zeros_like(like)
    return torch.cat([zeros if grad is None else grad for grad in grads], axis)


def as_delivered(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """A replayed gradient as a layer of `dtype` has it. In float16, a small one is zero."""
    return grad.to(dtype).to(grad.dtype) if dtype is torch.float16 else grad
