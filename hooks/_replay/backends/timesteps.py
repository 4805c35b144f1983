"""The backend for layers that torch runs as ordinary operations: it hooks each timestep's nodes.

On the CPU those are GRUs, RNNs, and the LSTMs that are packed, projected or in float64.
"""

from functools import partial

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from ..._base.private import Node, graph_task_id, hidden_from_modes, readable
from ..._base.private_kernels import cell_state_node, direction_nodes, timestep_nodes
from .interface import LayerReader, LayerRun, StateGradients, StateRequest

_HOOK_BYTES = 2048  # about what a hook on one node takes
_FEW_TIMESTEPS = 256


def attach(run: LayerRun) -> LayerReader | None:
    """Hooks a layer whose graph has a node for each state at each timestep."""
    output = run.outputs[0]
    # In half precision the replay, which computes in float32, is the more precise.
    if not readable(output) or output.dtype not in (torch.float32, torch.float64):
        return None
    timestep_bytes = output.nbytes // (run.layout.steps * run.directions)
    if run.layout.steps > _FEW_TIMESTEPS and timestep_bytes < 2 * _HOOK_BYTES:
        return None  # the hooks would outweigh the gradients, and so small a layer replays quickly
    nodes: list[Node] = []
    for joined in direction_nodes(output, run.directions):
        h = timestep_nodes(joined)
        nodes += h
        if len(run.initial) > 1:
            nodes += map(cell_state_node, h)
    if len(nodes) != run.directions * len(run.initial) * run.layout.steps or None in nodes:
        return None
    return _TimestepReader(nodes, run)


class _TimestepReader(LayerReader):
    """Copies each gradient to its rows as it arrives, so that autograd can free its own."""

    def __init__(self, nodes: list[Node], run: LayerRun) -> None:
        self._layout = run.layout
        self._widths = [state.shape[-1] for state in run.initial] * run.directions
        self._states = len(run.initial)
        self._task = -1
        self._grads: list[Tensor] = []
        """Of the latest pass, by direction and then state."""
        self._missing: list[int] = []
        """For each of those, how many timesteps have not arrived."""
        keep = self._keep
        for k, node in enumerate(nodes):
            node.register_prehook(partial(keep, k))

    def _keep(self, k: int, grads: tuple[Tensor | None]) -> None:
        try:
            hidden_from_modes(self._copy, *divmod(k, self._layout.steps), grads[0])
        except own_errors():  # out of memory, or a batched gradient
            self._task = -1  # the replay takes over

    def _copy(self, series: int, t: int, grad: Tensor | None) -> None:
        layout = self._layout
        if grad is None:
            return
        if self._task != graph_task_id():
            self._grads = [grad.new_empty((layout.rows, width)) for width in self._widths]
            self._task, self._missing = graph_task_id(), [layout.steps] * len(self._widths)
        rows = self._grads[series][layout.offsets[t] : layout.offsets[t + 1]]
        if grad.shape == rows.shape:
            rows.copy_(grad.detach() if grad.requires_grad else grad)
            self._missing[series] -= 1

    def read(self, request: StateRequest) -> StateGradients | None:
        own = slice(request.direction * self._states, (request.direction + 1) * self._states)
        if request.task != self._task or any(self._missing[own]):
            return None  # the engine left out a part of the layer
        if self._states > 1 and not request.is_finite:
            return None  # only the replay has the values of c
        return StateGradients(self._grads[own], None if request.is_finite else [request.h])

    def release(self) -> None:
        self._task, self._grads = -1, []
