"""Notes where a module call's inputs and output are in the graph, in its output node's metadata."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._base.private import Node, base_of, next_node_id, node_id
from ..._base.trees import Substitution, outputs_in, tensors_in
from ..._graph.backward import Graph
from ..._graph.forward_hooks import ForwardCall
from ..._graph.nodes import Key, key_of
from ..._graph.sequences import Sequence
from ..._graph.targets import Target
from .raw_input import RawInput, may_give_gradient


class Input(NamedTuple):
    """An argument that has a gradient."""

    number: int
    """Its index among all the tensors that the call was given."""
    key: Key
    shape: torch.Size


class View(NamedTuple):
    """Where an output lies in the tensor of which it is a view."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    base_shape: torch.Size
    base_stride: tuple[int, ...]


@dataclass(slots=True, eq=False)
class SequenceCall:
    """A call that may have taken a whole sequence."""

    target: Target
    sequence: Sequence
    inputs: list[Input]
    """Empty if the input is raw data that could not be given a gradient."""
    shape: torch.Size
    """The output's shape."""
    nodes: range
    """The ids of the nodes that it made."""
    is_checkpointed: bool
    overwritten: Any = None
    """Set for raw data: tells if something that was saved for its gradient has changed."""


class OutputEdge(NamedTuple):
    """Where a call's output is in the graph."""

    call: SequenceCall
    output: int
    view: View | None = None
    """Set if the node made the base of the output, and not the output itself."""

    def changed_copy(self, grad: Tensor, change: Callable[[Tensor], None]) -> Tensor:
        """Copies the node's `grad`, `change`s the output's part in place, and zeroes the rest."""
        view = self.view
        if view is None:
            change(copy := grad.clone(memory_format=torch.contiguous_format))
            return copy
        real, copy = (grad.new_empty_strided(view.base_shape, view.base_stride) for _ in range(2))
        inside = view.shape, view.stride, view.offset
        change(copy.zero_().as_strided(*inside).copy_(real.copy_(grad).as_strided(*inside)))
        return copy


class OpenCall:
    """Made before one call of a module. `leave` is the hook that runs after it."""

    def __init__(self, owner: object, call: ForwardCall) -> None:
        """`owner` is the metadata key under which the call is kept in the graph."""
        self._owner, self._target, self._is_checkpointed = owner, call.target, call.in_checkpoint
        self._raw: RawInput | None = None
        self._undo = ExitStack()
        call.on_exit += (self._undo.close,)
        arguments = call.args, call.kwargs
        tensors = [tensor for _, tensor in tensors_in(arguments)]
        self._lacks_gradient = bool(tensors) and _is_sequence_like(data := tensors[0])
        self._lacks_gradient = self._lacks_gradient and not data.requires_grad
        may_give = self._lacks_gradient and not call.in_checkpoint
        if may_give and may_give_gradient(call.target.module):
            raw = self._raw = RawInput(data)
            substitution = Substitution(lambda tensor: raw.alias if tensor is data else tensor)
            self._undo.callback(substitution.undo)
            arguments = substitution.apply((call.args, dict(call.kwargs)))
            tensors = [tensor for _, tensor in tensors_in(arguments)]
        self._inputs = _inputs(tensors)
        self._first_node = next_node_id()
        if self._raw is not None:
            self._undo.enter_context(self._raw)
        call.args, call.kwargs = arguments

    def leave(self, _: object, output: Any) -> Any:
        """Notes the call in the graph, and returns what the caller gets."""
        self._undo.close()
        if self._raw is not None:
            output = self._raw.release(self._target.module, output)
        made = (tensor for _, tensor in outputs_in(output) if tensor.grad_fn is not None)
        y = next(filter(_is_sequence_like, made), None)
        if y is None or not (self._inputs or self._lacks_gradient):
            return output
        nodes = range(self._first_node, next_node_id())
        sequence = Sequence(shapes=[tuple(y.shape)])
        call = SequenceCall(
            self._target, sequence, self._inputs, y.shape, nodes, self._is_checkpointed
        )
        if self._raw is not None:
            call.overwritten = self._raw.overwritten
        self._keep(y, OutputEdge(call, y.output_nr))
        base = base_of(y)
        if base is not None and base.grad_fn is not None and base.dtype == y.dtype:
            offset = int(y.storage_offset() - base.storage_offset())
            view = View(y.shape, y.stride(), offset, base.shape, base.stride())
            self._keep(base, OutputEdge(call, base.output_nr, view))
        return output

    def _keep(self, tensor: Tensor, edge: OutputEdge) -> None:
        node: Node = tensor.grad_fn
        if node_id(node) in edge.call.nodes:
            node.metadata.setdefault(self._owner, []).append(edge)


def _is_sequence_like(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_real_or_complex = tensor.is_floating_point() or tensor.is_complex()
    return is_dense and is_real_or_complex and tensor.dim() > 1 and tensor.numel() > 0


def _inputs(tensors: list[Tensor]) -> list[Input]:
    """Each tensor once, though self-attention is given the same one three times."""
    found: dict[Key, Input] = {}
    for number, x in enumerate(tensors):
        if x.requires_grad and _is_sequence_like(x) and not isinstance(x, nn.Parameter):
            found.setdefault(key_of(x), Input(number, key_of(x), x.shape))
    return list(found.values())


def outputs_in_graph(graph: Graph, owner: object) -> Iterator[tuple[Node, OutputEdge]]:
    """Each call in a graph, with the node that gets the gradient of its output.

    Once a view is changed in place, its gradient goes to the node of its base instead.
    """
    changed_at: dict[Node, int] = {}
    for node in graph.nodes:
        if node.name().endswith("CopySlices"):
            changed_at[node.next_functions[0][0]] = node_id(node)
    found: dict[SequenceCall, tuple[Node, OutputEdge]] = {}
    for node in graph.nodes:
        for edge in node.metadata.get(owner, ()):
            if edge.view is None:
                found.setdefault(edge.call, (node, edge))
            elif changed_at.get(node, -1) >= edge.call.nodes.stop:
                found[edge.call] = node, edge
    yield from found.values()
