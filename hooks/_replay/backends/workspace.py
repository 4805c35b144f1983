"""The backend for an LSTM that oneDNN runs: its backward pass leaves the answer in its workspace.

The layout of that is private, so it is believed only after three checks. The size must be exactly
the expected one. Once per process and size of layer, the result must be the replay's. And in every
pass a few timesteps must agree with the gradients that came in, and with each other.
"""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..._base.private import Node, graph_task_id, keeps_gates
from ..._base.private_kernels import ONEDNN_NODE, direction_nodes, onednn_workspace
from ..chunk import aten
from . import replay
from .interface import LayerReader, LayerRun, Request, StateGradients

Array: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]

PROVEN: dict[tuple[int, int, int], bool] = {}
"""By input size, hidden size and direction: whether the workspace has agreed with the replay."""
_TOLERANCE = 1e-3  # of a timestep's largest element. A wrong layout is off by all of it
_TINY = 1e-35  # below this, float32 has too few digits to compare
_SPOTS = 4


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


def regions_of(workspace: Tensor, sizes: Sizes) -> Regions | None:
    """Finds the regions, if the workspace has just the size that this layout gives it."""
    steps, batch, inputs, hidden = sizes
    both_layers, wide = 2 * (steps + 1), _stride(max(inputs, hidden))
    shapes = [
        (steps, _stride(4 * hidden)),  # the gates
        (steps, _stride(hidden)),
        (both_layers, wide),
        (both_layers, hidden),
        (both_layers, wide),  # what is sent between layers
        (both_layers, wide),  # what is sent back in time to h
        (both_layers, hidden),  # and to c
    ]
    starts = [0]
    for rows, width in shapes:
        starts.append(starts[-1] + _round_up(rows * batch * width, 1024))
    if workspace.dtype != torch.uint8 or workspace.shape != (4 * starts[-1],):
        return None
    floats = workspace.numpy().view(np.float32)

    def region(k: int, first: int, column: int = 0) -> Array:
        rows, width = shapes[k]
        whole = floats[starts[k] : starts[k] + rows * batch * width].reshape(rows, batch, width)
        return whole[first : first + steps, :, column : column + hidden]

    return Regions(
        forget_gate=region(0, 0, hidden),
        output_gate=region(0, 0, 3 * hidden),
        h_from_output=region(4, steps + 1),
        h_from_next=region(5, 1),
        c_from_next=region(6, 1),
        c_to_previous=region(6, 0),
    )


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _stride(width: int) -> int:
    """oneDNN pads a row to whole cache lines, and avoids strides at which the cache collides."""
    stride = _round_up(width, 16)
    return stride + 16 if stride % 256 == 0 else stride


def attach(run: LayerRun) -> LayerReader | None:
    """Holds the workspaces of a float32 layer that oneDNN ran."""
    output = run.outputs[0]
    if not (keeps_gates(output) and keeps_gates(run.x)):
        return None
    nodes = direction_nodes(output, run.directions)
    if not nodes or any(node.name() != ONEDNN_NODE for node in nodes):
        return None
    sizes = Sizes(run.layout.steps, run.layout.batch, run.x.shape[-1], run.initial[0].shape[-1])
    if PROVEN.get((sizes.inputs, sizes.hidden, 0)) is False:
        return None
    return _WorkspaceReader(nodes, sizes)


class _WorkspaceReader(LayerReader):
    """Holds each direction's workspace, and knows which pass wrote to it last."""

    def __init__(self, nodes: list[Node], sizes: Sizes) -> None:
        self._sizes = sizes
        self._workspaces = [onednn_workspace(node) for node in nodes]
        self._written_by = [-1] * len(nodes)
        for direction, node in enumerate(nodes):
            node.register_hook(partial(self._note_run, direction))

    def _note_run(self, direction: int, *_: object) -> None:
        if not torch.is_grad_enabled():  # `create_graph` takes other kernels
            self._written_by[direction] = graph_task_id()

    def read(self, request: Request) -> StateGradients | None:
        sizes, direction = self._sizes, request.direction
        kind = sizes.inputs, sizes.hidden, direction
        if self._written_by[direction] != request.task or PROVEN.get(kind) is False:
            return None
        if not request.is_finite:
            return None  # only the replay has the values of c
        regions = regions_of(self._workspaces[direction], sizes)
        if regions is None:
            PROVEN[kind] = False
            return None
        h = _as_run(request.h, sizes, direction)
        dh, dc = _total_gradients(regions, h)
        if not _spots_agree(regions, dc, request, sizes):
            return None
        grads = [(grad.flip(0) if direction else grad).flatten(0, 1) for grad in (dh, dc)]
        if kind in PROVEN:
            return StateGradients(grads, None)
        replayed = replay.read(request)
        if all(_is_telling(grad) for grad in replayed.grads):
            pairs = zip(grads, replayed.grads, strict=True)
            PROVEN[kind] = all(_agree(*(_by_timestep(g, sizes) for g in pair)) for pair in pairs)
        return StateGradients(grads, None) if PROVEN.get(kind) else replayed

    def release(self) -> None:
        self._workspaces, self._written_by = [], [-1] * len(self._written_by)


def _as_run(rows: Tensor, sizes: Sizes, direction: int) -> Tensor:
    """`[rows, hidden]` as `[steps, batch, hidden]`, in the order in which the timesteps ran."""
    steps = torch.unflatten(rows, 0, (sizes.steps, sizes.batch))
    return steps.flip(0) if direction else steps


def _total_gradients(regions: Regions, h: Tensor) -> tuple[Tensor, Tensor]:
    """Adds up the parts. That of `c` through `h` needs `tanh(c)`, for which `h / o` is quicker."""
    o, c_from_next = torch.from_numpy(regions.output_gate), torch.from_numpy(regions.c_from_next)
    dh = torch.from_numpy(regions.h_from_output) + torch.from_numpy(regions.h_from_next)
    slope = torch.div(h, o, out=torch.empty_like(dh))
    aten.tanh_backward.grad_input(o, slope, grad_input=slope)
    if slope.sum().isnan():
        slope.nan_to_num_(0)  # 0 / 0, where the gate is shut
    return dh, torch.addcmul(c_from_next, dh, slope, out=slope)


def _spots_agree(regions: Regions, dc: Tensor, request: Request, sizes: Sizes) -> bool:
    """Whether a few timesteps of the last sample are those of this pass, and fit together."""
    spots = np.s_[:: -max(1, sizes.steps // _SPOTS), -1]
    from_output, (to_last_h, _) = request.incoming.rows[0], request.incoming.final
    found = [regions.c_to_previous[spots], regions.h_from_output[spots]]
    expected = [dc.numpy()[spots] * regions.forget_gate[spots], np.zeros_like(found[1])]
    if from_output is not None:
        given = torch.unflatten(from_output, 0, (sizes.steps, sizes.batch)).numpy()
        expected[1] = (given[::-1] if request.direction else given)[spots]
    if to_last_h is not None:
        found.append(regions.h_from_next[-1:, -1])
        expected.append(to_last_h.numpy()[-1:])
    return _agree(np.concatenate(found), np.concatenate(expected))


def _agree(found: Array, expected: Array) -> bool:
    """Whether each row is the expected one, but for rounding. A NaN is a doubt."""
    limit = _TOLERANCE * np.abs(expected).max(1) + _TINY
    return bool((np.abs(found - expected).max(1) <= limit).all())


def _by_timestep(rows: Tensor, sizes: Sizes) -> Array:
    return rows.numpy().reshape(sizes.steps, -1)


def _is_telling(grad: Tensor) -> bool:
    """Whether agreeing with this gradient proves anything."""
    return bool(1e5 * _TINY < grad.abs().max() < torch.inf)
