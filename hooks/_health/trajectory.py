"""A site's inputs, states and gradients over time, made small enough to test and to keep.

Time runs in the order of the backward pass, so a later row is further back.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.axes import batched
from .._base.devices import send
from .._replay.scan import Incoming, LayerTape, joined
from .._signals.collector import Reached
from .._signals.masks import resized

MOST_TIMESTEPS = 4096
"""A check looks at the end of a longer sequence."""
MOST_LAGS = 1024
MOST_SAMPLES = 64
CALLS_AT_ONCE = 256
_WIDTH, _MOST_FEATURES = 64, 8192
NARROW = 32
"""A width that is enough for states and gradients, which vary in few directions."""


class Trajectory(NamedTuple):
    """The first three are `[timesteps, samples, at most 64 features]`, in float32."""

    inputs: Tensor
    states: Tensor
    grads: Tensor
    present: Tensor
    """`[timesteps, samples]`."""


@lru_cache(maxsize=32)
def fixed_random(rows: int, columns: int) -> NDArray[np.float32]:
    """The same random matrix at every check and on every rank. It keeps the size of a row."""
    matrix = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
    return matrix / np.float32(rows**0.5)


def sketch(rows: Tensor, width: int = _WIDTH) -> Tensor:
    """Projects a wide last axis on random directions, which nearly keeps its inner products."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(-2)
    rows = rows[..., :: -(-rows.shape[-1] // _MOST_FEATURES)]
    if rows.shape[-1] <= _WIDTH:
        return rows.to(torch.float32)
    directions = send(fixed_random(rows.shape[-1], width), torch.float32, rows.device)
    at_once = max(1, (1 << 20) // rows[0].numel())
    return joined([part.to(torch.float32) @ directions for part in rows.split(at_once)])


def _summed(sketches: list[Tensor]) -> Tensor:
    width = max(each.shape[-1] for each in sketches)
    first, *others = (resized(each, each.dim() - 1, width) for each in sketches)
    return sum(others, first)


def of_layer(tape: LayerTape, incoming: Incoming) -> Trajectory:
    """The trajectory of one stretch of a built-in."""
    layout = tape.layout

    def arranged(padded: Tensor) -> Tensor:
        padded = padded[:, :MOST_SAMPLES]
        if tape.reverse:
            return padded[:MOST_TIMESTEPS]
        return padded[-MOST_TIMESTEPS:]

    def sketched(rows: Tensor, width: int = NARROW) -> Tensor:
        if layout.dense:
            return sketch(arranged(layout.pad(rows)), width)
        return arranged(layout.pad(sketch(rows, width)))

    states = sketched(tape.h)
    present = states.new_ones(states.shape[:2], dtype=torch.bool)
    if layout.mask is not None:
        present = arranged(layout.mask)
    grads = [sketched(rows) for rows in incoming.rows if rows is not None]
    for final in incoming.final:
        if final is not None:
            grads.append(_at_final_timesteps(tape, final, present))
    parts = sketched(tape.x, _WIDTH), states, _summed(grads), present
    return Trajectory._make(part if tape.reverse else part.flip(0) for part in parts)


def _at_final_timesteps(tape: LayerTape, final: Tensor, present: Tensor) -> Tensor:
    """The gradient of the final states, at each sample's last timestep and zero elsewhere."""
    final = sketch(final, NARROW)
    if tape.layout.order is not None:
        final = torch.empty_like(final).index_copy_(0, tape.layout.order, final)
    count = present.cumsum(0)
    is_final = present & (count == (1 if tape.reverse else count[-1]))
    return is_final[..., None] * final[:MOST_SAMPLES]


def of_custom_calls(calls: Reached, batch_dim: int | None) -> Iterator[Trajectory]:
    """The trajectory of a custom loop, in pieces.

    Which of its arguments are inputs is not known. Its outputs stand for them, as each is made
    from the input of its timestep.
    """

    def shapes(pair: tuple[Any, Any]) -> Any:
        tensors = pair[0].values, pair[1].grads
        return [[(path, x.shape, x.dtype) for path, x in each.items()] for each in tensors]

    def sketched(by_call: list[dict[Any, Tensor]]) -> Tensor:
        parts = []
        for path in by_call[0]:
            rows = batched(torch.stack([each[path] for each in by_call]), None, batch_dim)
            parts.append(sketch(rows[:, :MOST_SAMPLES].unsqueeze(-1).flatten(2)))
        batch = max(part.shape[1] for part in parts)
        return _summed([part for part in parts if part.shape[1] == batch])

    for _, run in itertools.groupby(reversed(calls[-MOST_TIMESTEPS:]), shapes):
        while alike := list(itertools.islice(run, CALLS_AT_ONCE)):
            if alike[0][0].values:
                states = sketched([call.values for call, _ in alike])
                grads = sketched([gradients.grads for _, gradients in alike])
                present = states.new_ones(states.shape[:2], dtype=torch.bool)
                yield Trajectory(states, states, resized(grads, 1, states.shape[1]), present)


def concatenated(parts: Iterable[Trajectory], axis: int) -> Trajectory:
    """Joins trajectories in time (axis 0), or as further samples (axis 1)."""
    return Trajectory._make(padded_cat(list(field), axis) for field in zip(*parts, strict=True))


def padded_cat(tensors: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with zeros where the other axes differ in size."""
    for other in range(tensors[0].dim()):
        if other != axis:
            size = max(tensor.shape[other] for tensor in tensors)
            tensors = [resized(tensor, other, size) for tensor in tensors]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def counted_from(start: Tensor, present: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Lines samples up, each at its own timestep `start`.

    Returns the index for `taken`, and `[rows, samples]` that says where a sample is present.
    """
    steps, batch = present.shape
    time = start + torch.arange(rows, device=start.device)[:, None]
    index = time.clamp_max(steps - 1) * batch + torch.arange(batch, device=start.device)
    return index, (time < steps) & taken(present, index)


def taken(values: Tensor, index: Tensor) -> Tensor:
    """The rows of `[timesteps, samples, ...]` that `counted_from` chose."""
    return torch.unflatten(values.flatten(0, 1).index_select(0, index.flatten()), 0, index.shape)


def first_true(mask: Tensor) -> Tensor:
    """For each sample, its first timestep in `mask`, or the number of timesteps."""
    return (mask.cumsum(0) == 0).sum(0)
