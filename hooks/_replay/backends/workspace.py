"""The backend for an LSTM that oneDNN runs: its backward pass leaves the answer in its workspace.

The layout of that is private, so it is believed only after three checks. The size must be exactly
the expected one. Once per process and size of layer, the result must be the replay's. And in every
pass a few timesteps must agree with the gradients that came in, and with each other.

The workspace is about ten times the size of the answer. So it is read as soon as its node has run,
and is freed when autograd would have freed it.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidecar import native
from sidecar.terms.guards import own_errors

from ..._base.devices import as_array
from ..._base.private import Node, graph_task_id, keeps_gates
from ..._base.private_kernels import (
    ONEDNN_NODE,
    direction_nodes,
    onednn_output,
    onednn_workspace,
    running_node,
)
from .interface import LayerReader, LayerRun, StateGradients, StateRequest
from .workspace_layout import Array, Regions, Sizes, regions_of

PROVEN: dict[tuple[int, int, int], bool] = {}
"""By input size, hidden size and direction: whether the workspace has agreed with the replay."""
_TOLERANCE = 1e-3  # of a timestep's largest element. A wrong layout is off by all of it
_TINY = 1e-32  # below this, float32 and the replay have too few digits to compare
_SPOTS = 4


def attach(run: LayerRun) -> LayerReader | None:
    """Hooks the nodes of a float32 layer that oneDNN ran."""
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


class _Reading(NamedTuple):
    """What one run of autograd's engine left in the workspace of one direction."""

    task: int
    dh: Array
    dc: Array


class _WorkspaceReader(LayerReader):
    """Holds the gradients that the latest pass gave each direction."""

    def __init__(self, nodes: list[Node], sizes: Sizes) -> None:
        self._sizes = sizes
        self._readings: dict[int, _Reading] = {}
        for direction, node in enumerate(nodes):
            node.register_hook(partial(self._after_node, direction))

    def _after_node(self, direction: int, _: object, entered: tuple[Tensor | None, ...]) -> None:
        self._readings.pop(direction, None)
        if torch.is_grad_enabled():  # `create_graph` takes other kernels
            return
        try:
            self._take_reading(running_node(), direction, entered)
        except own_errors():
            return  # it is a doubt like any other, so the replay serves

    def _take_reading(self, node: Node, direction: int, entered: tuple[Tensor | None, ...]) -> None:
        sizes = self._sizes
        regions = regions_of(onednn_workspace(node), sizes)
        if regions is None:
            PROVEN[sizes.inputs, sizes.hidden, direction] = False
            return
        as_run = np.s_[::-1] if direction else np.s_[:]
        h = as_array(onednn_output(node))
        dh, dc = np.empty(h.shape, np.float32), np.empty(h.shape, np.float32)
        add_up = _add_up if native.LSTM is None else native.LSTM.add_up
        parts = regions.h_from_output, regions.h_from_next, regions.c_from_next
        add_up(dh[as_run], dc[as_run], h[as_run], regions.output_gate, *parts)
        if _spots_agree(regions, dc[as_run], entered, as_run):
            self._readings[direction] = _Reading(graph_task_id(), dh, dc)

    def read(self, request: StateRequest) -> StateGradients | None:
        sizes, reading = self._sizes, self._readings.get(request.direction)
        kind = sizes.inputs, sizes.hidden, request.direction
        if reading is None or reading.task != request.task or PROVEN.get(kind) is False:
            return None
        if not request.is_finite:
            return None  # only the replay has the values of c
        grads = [torch.from_numpy(grad.reshape(-1, sizes.hidden)) for grad in reading[1:]]
        if kind in PROVEN:
            return StateGradients(grads, None)
        replayed = request.replayed()
        if all(_is_telling(grad) for grad in replayed.grads):
            pairs = zip(grads, replayed.grads, strict=True)
            PROVEN[kind] = all(_agree(*(_by_timestep(g, sizes) for g in pair)) for pair in pairs)
        return StateGradients(grads, None) if PROVEN.get(kind) else replayed

    def release(self) -> None:
        self._readings.clear()


def _add_up(dh: Array, dc: Array, h: Array, o: Array, *parts: Array) -> None:
    """What `native.LSTM.add_up` does. `h / o` is `tanh(c)`, and is quicker to get."""
    h_from_output, h_from_next, c_from_next = parts
    with np.errstate(all="ignore"):
        np.add(h_from_output, h_from_next, out=dh)
        np.divide(h, o, out=dc)
        if not o.all():
            dc[o == 0] = 0
        np.subtract(1, np.square(dc, out=dc), out=dc)
        dc *= o
        dc *= dh
        dc += c_from_next


def _spots_agree(
    regions: Regions, dc: Array, entered: tuple[Tensor | None, ...], as_run: slice
) -> bool:
    """Whether a few timesteps of the last sample have what entered the node, and fit together."""
    spots = np.s_[:: -max(1, len(dc) // _SPOTS), -1]
    to_output, to_last_h = entered[:2]
    if to_output is None:
        if regions.h_from_output[spots].any():
            return False
    elif regions.h_from_output[spots].tobytes() != as_array(to_output)[as_run][spots].tobytes():
        return False
    last_h = regions.h_from_next[-1, -1]
    if to_last_h is None:
        if last_h.any():
            return False
    elif last_h.tobytes() != as_array(to_last_h)[..., -1, :].tobytes():
        return False
    with np.errstate(all="ignore"):
        return _agree(regions.c_to_previous[spots], dc[spots] * regions.forget_gate[spots])


def _agree(found: Array, expected: Array) -> bool:
    """Whether each row is the expected one, but for rounding. A NaN is a doubt."""
    limit = _TOLERANCE * np.abs(expected).max(1, keepdims=True) + _TINY
    return bool((np.abs(found - expected) <= limit).all())


def _by_timestep(rows: Tensor, sizes: Sizes) -> Array:
    return rows.numpy().reshape(sizes.steps, -1)


def _is_telling(grad: Tensor) -> bool:
    """Whether agreeing with this gradient proves anything."""
    return bool(1e5 * _TINY < grad.abs().max() < torch.inf)
