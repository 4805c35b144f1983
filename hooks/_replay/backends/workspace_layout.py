"""Where oneDNN keeps an LSTM's gates and gradients in its workspace. It promises none of this."""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
_FLOAT = np.dtype(np.float32)


class Sizes(NamedTuple):
    """The sizes of one direction of a layer."""

    steps: int
    batch: int
    inputs: int
    hidden: int


class Regions(NamedTuple):
    """Views of a workspace, `[steps, batch, hidden]`, in the order in which the timesteps ran."""

    forget_gate: Array
    output_gate: Array
    h_from_output: Array
    h_from_next: Array
    c_from_next: Array
    c_to_previous: Array


class _Place(NamedTuple):
    """Of one of the `Regions`, in bytes."""

    offset: int
    strides: tuple[int, int, int]


def regions_of(workspace: Tensor, sizes: Sizes) -> Regions | None:
    """Finds the regions, if the workspace has just the size that this layout gives it."""
    size, places = _layout(sizes)
    if workspace.dtype != torch.uint8 or workspace.shape != (size,):
        return None
    memory, shape = workspace.numpy(), (sizes.steps, sizes.batch, sizes.hidden)
    return Regions(*[np.ndarray(shape, _FLOAT, memory, *place) for place in places])


@functools.lru_cache(maxsize=256)
def _layout(sizes: Sizes) -> tuple[int, list[_Place]]:
    """The size of the workspace in bytes, and the place of each of the `Regions`."""
    steps, batch, inputs, hidden = sizes
    both_layers, wide = 2 * (steps + 1), _stride(max(inputs, hidden))
    parts = [
        (steps, _stride(4 * hidden)),  # the gates
        (steps, _stride(hidden)),
        (both_layers, wide),
        (both_layers, hidden),
        (both_layers, wide),  # what is sent between layers
        (both_layers, wide),  # what is sent back in time to h
        (both_layers, hidden),  # and to c
    ]
    starts = [0]
    for rows, width in parts:
        starts.append(starts[-1] + _round_up(rows * batch * width, 1024))

    def place(part: int, first_step: int, column: int = 0) -> _Place:
        width = parts[part][1]
        offset = starts[part] + first_step * batch * width + column
        return _Place(4 * offset, (4 * batch * width, 4 * width, 4))

    gates = [place(0, 0, hidden), place(0, 0, 3 * hidden)]
    return 4 * starts[-1], [*gates, place(4, steps + 1), place(5, 1), place(6, 1), place(6, 0)]


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _stride(width: int) -> int:
    """oneDNN pads a row to whole cache lines, and avoids strides at which the cache collides."""
    stride = _round_up(width, 16)
    return stride + 16 if stride % 256 == 0 else stride
