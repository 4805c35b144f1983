"""Classifies autograd nodes by their operation, and finds the weights that they use."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..._base.private import LEAF, Node, gradient_metadata, node_id
from ..._base.private_loops import COPY_SLICES, part_taken
from ..._graph.nodes import Edge, sources
from ..._graph.placeholders import is_placeholder
from .bytecode import LoopCode
from .target import LoopWeight

_REARRANGING = tuple(
    f"{name}Backward"
    for name in (
        *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Alias", "AsStrided", "Expand", "Clone"),
        *("T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "ToCopy", "Select", "Slice"),
        *("Unbind", "Split", "SplitWithSizes", "BackwardHookFunction", "JoinCopy"),
    )
)
_JOINING = ("CatBackward", "StackBackward", COPY_SLICES, "torch::autograd::CopyBackwards")
_GATHERING = tuple(
    f"{name}Backward"
    for name in (
        *("Add", "Sub", "Maximum", "Minimum", "Where"),
        *("IndexPut", "IndexPutImpl", "IndexAdd", "IndexCopy", "Scatter", "ScatterAdd"),
    )
)
_MASKING = ("MulBackward", "NativeDropoutBackward", "MaskedFillBackward")
_PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "MvBackward", "ConvolutionBackward")
_IN_PLACE_METHODS = frozenset(("mul_", "div_", "sub_", "pow_", "addcmul_", "addmm_", "lerp_"))
_LONGEST_CHAIN = 8


def only_moves(node: Node) -> bool:
    """Whether a node only reshapes, slices, copies or joins its inputs."""
    return bool(node.name().startswith(_REARRANGING + _JOINING))


def only_gathers(node: Node) -> bool:
    """Whether a node only adds, selects or moves values, as in `total += loss`."""
    return bool(node.name().startswith(_GATHERING + _REARRANGING + _JOINING))


def only_masks(node: Node) -> bool:
    """Whether a node selects among its inputs, or multiplies one by a constant, as dropout does."""
    name = node.name()
    if name.startswith("WhereBackward"):
        return True
    return name.startswith(_MASKING) and sum(1 for _ in sources(node)) == 1


def shape_at(edge: Edge) -> tuple[int, ...]:
    """The shape of an edge's tensor."""
    return tuple(gradient_metadata(edge[0])[edge[1]].shape)


def written_values(edge: Edge, since: int, loop: LoopCode) -> list[Edge]:
    """What `buffer[t] = h` has assigned since a node id. For other tensors, `[edge]`."""
    node, values = edge[0], []
    if node.name() != COPY_SLICES:
        return [edge]
    while node is not None and since <= node_id(node) != LEAF:
        if node.name() != COPY_SLICES:
            return [edge]  # the tensor itself is new, and was then patched
        (node, _), *operands = node.next_functions
        if len(operands) == 1 and (value := operands[0][0]) is not None and node_id(value) != LEAF:
            values.append(operands[0])
            if value.name().startswith("AsStrided") and value.next_functions[0][0] is node:
                node = node.next_functions[0][0]  # `buffer[t] *= x` changes a part, and assigns it
    # In the graph, `buffer[t].mul_(x)` looks like an assignment, but its `x` is no state.
    if values and loop.attributes.isdisjoint(_IN_PLACE_METHODS):
        return values[::-1]
    # Hooking a buffer with a time axis would copy its whole gradient at each timestep.
    return [edge] if len(shape_at(edge)) < 3 else []


def assigned_parts(node: Node, buffer: Tensor, edges: list[Edge]) -> list[Tensor]:
    """The parts of a buffer to which `written_values` found that `edges` were assigned.

    `node` is the buffer's. An assignment's backward picks its part out of a gradient, and so it
    does out of the buffer. Calling a node runs no hook, and frees nothing.
    """
    parts: dict[Edge, Tensor] = {}
    while len(parts) < len(set(edges)) and node is not None and node.name() == COPY_SLICES:
        before, *operands = node.next_functions
        if operands and operands[0] in edges:
            with torch.no_grad():
                parts.setdefault(operands[0], node(buffer.detach())[1])
        node = before[0]
    return [parts[edge] for edge in edges] if len(parts) == len(set(edges)) else []


def weights_in(nodes: Iterable[Node], derived: bool) -> dict[LoopWeight, int]:
    """The weights that some nodes compute with, each with its number of elements.

    With `derived`, a function of one leaf counts as that leaf, as `a.sigmoid()` does for `a`.
    Without it, a leaf that is no parameter counts only in a matrix product, as it may be an input.
    """
    found: dict[LoopWeight, int] = {}
    for node in nodes:
        name = node.name()
        if name.startswith(_REARRANGING):
            continue
        for source, output in node.next_functions:
            if source is not None and (behind := _weight_behind(source, output, derived)):
                weight, most = behind
                if is_placeholder(source):
                    found[weight] = most
                elif derived or weight.is_parameter or name.startswith(_PRODUCTS):
                    found[weight] = min(math.prod(shape_at((source, output))), most)
    return found


def _weight_behind(node: Node, output: int, derived: bool) -> tuple[LoopWeight, int] | None:
    """The leaf that an edge leads to through a chain of one-input nodes, and the leaf's size."""
    parts: list[object] = []
    for _ in range(_LONGEST_CHAIN):
        if node_id(node) == LEAF:
            leaf = getattr(node, "variable", None)
            if leaf is None:
                return None
            return LoopWeight(id(leaf), tuple(parts), isinstance(leaf, nn.Parameter)), leaf.numel()
        if not (derived or node.name().startswith(_REARRANGING)):
            return None
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if len(edges) != 1:
            return None
        if (part := part_taken(node, output)) is not None:
            parts.append(part)
        node, output = edges[0]
    return None
