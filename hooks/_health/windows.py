"""A window: the timesteps of a site that one backward pass goes through, made small enough to test.

Time runs in the order of the backward pass, so a later row is further back. Each tensor has a first
axis of sites, so that the layers of a module are measured in the same operations.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.axes import batched
from .._base.devices import send
from .._base.private import readable
from .._replay.scan import Incoming, LayerTape, joined
from .._signals.collector import Reached
from .._signals.masks import resized, stacked

SITES, TIME, SAMPLES = range(3)
"""The first axes of a window's tensors."""
MOST_TIMESTEPS = 4096
"""A check looks at the end of a longer sequence."""
MOST_LAGS = 1024
MOST_ROWS = 1 << 15
"""Timesteps times samples."""
_MOST_SAMPLES = 64
_WIDTH, _MOST_FEATURES = 64, 8192
_NARROW = 32  # enough for states and gradients, which vary in few directions
_ELEMENTS_AT_ONCE = 1 << 20
_LAGS_BEFORE = 64
"""How many inputs from before the window are tested."""
_MOST_OVERLAP = 256
_MOST_STEPS = 9
_MOST_CUSTOM_STEPS = 2  # tracing a custom loop costs far more


class Window(NamedTuple):
    """The first three are `[sites, timesteps, samples, at most 64 features]`, in float32."""

    inputs: Tensor
    states: Tensor
    grads: Tensor
    present: Tensor
    """`[sites, timesteps, samples]`."""

    @classmethod
    def joined(cls, parts: Sequence["Window"], axis: int) -> "Window":
        """Joins windows along `SITES`, `TIME` or `SAMPLES`."""
        return cls._make(padded_cat(field, axis) for field in zip(*parts, strict=True))


def samples_for(timesteps: int, fewest: int = 16) -> int:
    """How many samples a check looks at. Long sequences get fewer, which bounds its memory."""
    return max(min(MOST_ROWS // timesteps, _MOST_SAMPLES), fewest)


@lru_cache(maxsize=64)
def fixed_random(rows: int, columns: int, device: torch.device) -> Tensor:
    """The same random matrix at every check and on every rank. It keeps the size of a row."""
    matrix = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
    return send(matrix / np.float32(rows**0.5), torch.float32, device)


def _narrowed(rows: Tensor, width: int = _WIDTH) -> Tensor:
    """Projects a wide last axis on random directions, which nearly keeps its inner products."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(-2)
    rows = rows[..., :: -(-rows.shape[-1] // _MOST_FEATURES)]
    if rows.shape[-1] <= _WIDTH:
        return rows.float()
    directions = fixed_random(rows.shape[-1], width, rows.device)
    if not rows.is_cpu:
        return rows.float() @ directions
    at_once = max(1, _ELEMENTS_AT_ONCE // rows[0].numel())
    return joined([part.float() @ directions for part in rows.split(at_once)])


def _summed(parts: list[Tensor]) -> Tensor:
    width = max(each.shape[-1] for each in parts)
    first, *others = (resized(each, each.dim() - 1, width) for each in parts)
    return sum(others, first)


def layer_window(tape: LayerTape, incoming: Incoming, samples: int) -> Window:
    """The window of one layer of a built-in, or of one piece of it."""
    layout = tape.layout

    def cut(padded: Tensor) -> Tensor:
        return (padded[:MOST_TIMESTEPS] if tape.reverse else padded[-MOST_TIMESTEPS:])[:, :samples]

    def narrowed(rows: Tensor, width: int = _NARROW) -> Tensor:
        if layout.dense:
            return _narrowed(cut(layout.pad(rows)), width)
        return cut(layout.pad(_narrowed(rows, width)))

    states = narrowed(tape.h)
    if layout.mask is None:
        present = states.new_ones(states.shape[:2], dtype=torch.bool)
    else:
        present = cut(layout.mask)
    grads = [narrowed(rows) for rows in incoming.rows if rows is not None]
    if finals := [_narrowed(final, _NARROW) for final in incoming.final if final is not None]:
        count = present.cumsum(0)
        is_final = present & (count == (1 if tape.reverse else count[-1]))
        final = _in_callers_order(tape, _summed(finals))[:samples]
        grads.append(torch.where(is_final[..., None], final, 0))
    parts = narrowed(tape.x, _WIDTH), states, _summed(grads), present
    return Window._make((part if tape.reverse else part.flip(0))[None] for part in parts)


def initial_state(tape: LayerTape, samples: int) -> Tensor:
    """The `h` before a layer's window, as one more timestep. No window leads into a reverse one."""
    initial = _in_callers_order(tape, _narrowed(tape.initial[0], _NARROW))[None, None, :samples]
    return torch.zeros_like(initial) if tape.reverse else initial


def _in_callers_order(tape: LayerTape, states: Tensor) -> Tensor:
    order = tape.layout.order
    return states if order is None else torch.empty_like(states).index_copy_(0, order, states)


def custom_windows(calls: Reached, batch_dim: int | None, samples: int) -> Iterator[Window]:
    """The window of a custom loop, in pieces.

    Which of a call's arguments are inputs is not known. Its outputs stand for them, as each is made
    from the input of its timestep.
    """

    def shapes(pair: tuple[Any, Any]) -> Any:
        tensors = pair[0].values, pair[1].grads
        return [[(path, x.shape, x.dtype) for path, x in each.items()] for each in tensors]

    def summed(by_call: list[dict[Any, Tensor]]) -> Tensor:
        parts = []
        for path in by_call[0]:
            rows = batched(stacked([each[path] for each in by_call]), None, batch_dim)
            parts.append(_narrowed(rows[:, :samples].unsqueeze(-1).flatten(2)).contiguous())
        batch = max(part.shape[1] for part in parts)
        return _summed([part for part in parts if part.shape[1] == batch])

    for (outputs, _), run in itertools.groupby(reversed(calls[-MOST_TIMESTEPS:]), shapes):
        size = max((shape.numel() for _, shape, _ in outputs), default=0)
        while size and (some := list(itertools.islice(run, max(_ELEMENTS_AT_ONCE // size, 1)))):
            states = summed([call.values for call, _ in some])
            grads = summed([each.grads for _, each in some])
            present = states.new_ones(states.shape[:2], dtype=torch.bool)
            parts = states, states, resized(grads, 1, states.shape[1]), present
            yield Window._make(part[None] for part in parts)


def padded_cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with zeros where the other axes differ in size."""
    if len(tensors) == 1:
        return tensors[0]
    shapes = [tensor.shape for tensor in tensors]
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
        return torch.cat(list(tensors), axis)
    sizes = [shape[axis] for shape in shapes]
    largest = [max(each) for each in zip(*shapes, strict=True)]
    whole = tensors[0].new_zeros((*largest[:axis], sum(sizes), *largest[axis + 1 :]))
    for part, tensor in zip(whole.split(sizes, axis), tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return whole


def first_true(mask: Tensor) -> Tensor:
    """`[sites, 1, samples]`: each sample's first timestep in `mask`, or else their number."""
    return (mask.cumsum(TIME) == 0).sum(TIME, keepdim=True)


def align_at(start: Tensor, present: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Lines samples up, each at its own timestep `start`, for at most so many lags.

    Returns the timestep of each lag and sample, for `at_timesteps`, and whether it is present.
    """
    steps = present.shape[TIME]
    time = start + torch.arange(min(steps, most), device=start.device)[:, None]
    exists = time < steps
    return time.clamp_max_(steps - 1), exists & present.gather(TIME, time)


def at_timesteps(values: Tensor, time: Tensor) -> Tensor:
    """The features of each sample at its timesteps in `time`."""
    return values.gather(TIME, time[..., None].expand(*time.shape, values.shape[-1]))


class StepsBefore:
    """How many steps before a check must keep their inputs. Zero while all states start at zero."""

    def __init__(self) -> None:
        self.host = np.zeros(1, np.int64)
        """The number of steps. A GPU writes it asynchronously, so reading it causes no sync."""
        self._pinned: Tensor | None = None
        self._on_device: Tensor | None = None

    def note(self, window: Window, initial: Tensor | None) -> None:
        """Raises the number to what a window needs. `initial` is None if that is not known."""
        steps = -(-_LAGS_BEFORE // window.present.shape[TIME])
        steps = min(steps, _MOST_CUSTOM_STEPS if initial is None else _MOST_STEPS)
        if steps <= self.host[0]:
            return
        if initial is not None and initial.is_cuda:
            self._raise_later(initial.any()[None] * steps)
        elif initial is None or not readable(initial) or initial.any():
            self.host[0] = steps

    def _raise_later(self, steps: Tensor) -> None:
        if self._pinned is None:
            self._pinned = torch.from_numpy(self.host).pin_memory()
            self.host = self._pinned.numpy()
        if self._on_device is not None and self._on_device.device == steps.device:
            steps = torch.maximum(steps, self._on_device)
        self._on_device = steps.clamp_min_(int(self.host[0]))
        self._pinned.copy_(steps, non_blocking=True)


class Inputs(NamedTuple):
    """Inputs and their mask, with the axes of a `Window`."""

    values: Tensor
    present: Tensor


class EarlierWindows:
    """Keeps the inputs from before a window, where a detached state is carried between steps.

    The dependence test needs them to tell that the window is too short. They are never sent.
    """

    def __init__(self) -> None:
        self._last: tuple[int, Inputs, Tensor] | None = None
        """The last window's step, inputs and states."""

    def advance(self, step: int, window: Window, initial: Tensor | None, keep: bool) -> Inputs:
        """A window's inputs, with those from before it if the last step was kept.

        A custom loop's `initial` state is not known, so its windows are taken to follow one
        another. If they do not, the test finds no dependence.
        """
        last, self._last = self._last, None
        inputs = Inputs(window.inputs, window.present)
        if last and last[0] == step - 1 and _are_alike(last[2], window.states):
            earlier = _inputs_before(*last[1:], window, initial)
            pairs = zip(inputs, earlier, strict=True)
            inputs = Inputs._make(padded_cat(pair, TIME) for pair in pairs)
        if keep:
            kept = Inputs._make(each[:, : _MOST_OVERLAP + _LAGS_BEFORE].clone() for each in inputs)
            self._last = step, kept, window.states[:, :_MOST_OVERLAP].clone()
        return inputs


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape[TIME + 1 :] == b.shape[TIME + 1 :] and a.device == b.device


def _inputs_before(last: Inputs, states: Tensor, window: Window, initial: Tensor | None) -> Inputs:
    """Returns the inputs before a window.

    Windows may overlap, so each sample's initial state is looked up among the last `states`.
    """
    is_carried = window.present[:, -1:]
    if initial is None:
        start = torch.zeros_like(is_carried, dtype=torch.int64)
    else:
        distance, start = (states - initial).square().sum(-1).min(TIME, keepdim=True)
        is_carried = is_carried & (distance < 0.05 * initial.square().sum(-1))
    time, present = align_at(start, last.present, _LAGS_BEFORE)
    return Inputs(at_timesteps(last.values, time), present & is_carried)
