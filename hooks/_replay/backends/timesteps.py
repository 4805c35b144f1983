"""The backend for layers that torch runs as ordinary operations: it hooks each timestep's nodes.

On the CPU those are GRUs, RNNs, and the LSTMs that are packed, projected or in float64.
"""

from functools import partial

import torch
from torch import Tensor

from ..._base.private import Node, graph_task_id, readable
from ..._base.private_kernels import cell_state_node, direction_nodes, timestep_nodes
from .interface import LayerReader, LayerRun, Request, StateGradients


def attach(run: LayerRun) -> LayerReader | None:
    """Hooks a layer whose graph has a node for each state at each timestep."""
    output = run.outputs[0]
    # In half precision the replay, which computes in float32, is the more precise.
    if not readable(output) or output.dtype not in (torch.float32, torch.float64):
        return None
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
    """Holds the gradients of the latest pass, by direction, then state, then timestep."""

    def __init__(self, nodes: list[Node], run: LayerRun) -> None:
        self._layout = run.layout
        self._widths = [state.shape[-1] for state in run.initial]
        self._count = len(nodes)
        self._task = -1
        self._grads: list[Tensor | None] = []
        keep = self._keep
        for k, node in enumerate(nodes):
            node.register_prehook(partial(keep, k))

    def _keep(self, k: int, grads: tuple[Tensor | None]) -> None:
        if self._task != graph_task_id():
            self._task, self._grads = graph_task_id(), [None] * self._count
        grad = grads[0]
        if grad is not None and grad.requires_grad:
            grad = grad.detach()  # or the graph would hold itself, through this hook
        self._grads[k] = grad

    def read(self, request: Request) -> StateGradients | None:
        states, steps = len(self._widths), self._layout.steps
        if request.task != self._task:
            return None
        if states > 1 and not request.is_finite:
            return None  # only the replay has the values of c
        grads = []
        for state, width in enumerate(self._widths):
            first = (request.direction * states + state) * steps
            parts = [grad for grad in self._grads[first : first + steps] if grad is not None]
            if len(parts) < steps:
                return None  # the engine left out a part of the layer
            grads.append(torch.cat(parts))
            if grads[-1].shape != (self._layout.rows, width):
                return None
        return StateGradients(grads, None if request.is_finite else [request.h])

    def release(self) -> None:
        self._task, self._grads = -1, []
