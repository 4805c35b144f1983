"""Helpers that walk the autograd graph and identify the tensors in it."""

import random
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import Tensor

from .._base.private import CHECKPOINT_NODE, LEAF, Node, node_id

Edge: TypeAlias = tuple[Node, int]
"""A node, and which of its outputs."""
Key: TypeAlias = tuple[int, int] | int
"""Names a tensor without keeping the graph alive: (node id, output), or a leaf's `id`."""
PASSES_ON = "sidecar.passes_on"
"""A metadata key for a node that only passes its first input on. `_compiled/join.py` sets it."""
PLACEHOLDERS = "sidecar.placeholders"
"""A key in the metadata of a reentrant checkpoint's node: the placeholder edge of each output."""


_SOURCES = "sidecar.sources"
_CAST = "ToCopyBackward0"
_coin = random.Random(0).random
_CHANCE, _NESTING = 1 / 32, 64


def limit_recursion(node: Node) -> None:
    """Call this on each node that Python touches, or freeing a long graph overflows the C stack.

    Torch frees a graph iteratively, but nodes that have a Python object are freed recursively.
    Python frees deeply nested tuples iteratively. So one node in 32 also holds its sources through
    such tuples, which breaks the recursion there. A random choice works for any shape of graph.
    """
    if _coin() < _CHANCE:
        hold_sources(node)


def next_edges(node: Node) -> tuple[Edge, ...]:
    """Returns `node.next_functions`, and calls `limit_recursion` on them if there are many.

    Reading `next_functions` gives every source a Python object, even if the caller never visits it.
    The node of a `torch.stack` over time has one source for each timestep.
    """
    edges: tuple[Edge, ...] = node.next_functions
    if len(edges) > _NESTING:
        for source, _ in edges:
            if source is not None:
                limit_recursion(source)
    return edges


def hold_sources(node: Node) -> None:
    """Makes a node hold its sources through nested tuples. `limit_recursion` says why."""
    held: object = node.next_functions
    for _ in range(_NESTING):
        held = (held,)
    node.metadata[_SOURCES] = held


def key_of(tensor: Tensor) -> Key:
    """The key of a tensor."""
    node = tensor.grad_fn
    if node is None:
        return id(tensor)
    return node_id(node), tensor.output_nr


def key_at(node: Node, output: int) -> Key:
    """The key of the tensor that an edge leads to."""
    at = node_id(node)
    if at == LEAF and hasattr(node, "variable"):
        return id(node.variable)
    return at, output


def keys_at(node: Node, output: int) -> tuple[Key, ...]:
    """The key of an edge's tensor, plus its source's if it is a leaf's cast or a `copy_input`."""
    if cast_leaf(node) is None and not (node.name() == _CAST and PASSES_ON in node.metadata):
        return (key_at(node, output),)
    return key_at(node, output), key_at(*node.next_functions[0])


def cast_leaf(node: Node) -> Node | None:
    """If a node only casts a leaf, the leaf's node. Autocast shares such a cast among all calls."""
    if node.name() != _CAST:
        return None
    source = node.next_functions[0][0]
    if source is not None and node_id(source) == LEAF:
        return source
    return None


def resolve(node: Node, output: int) -> Edge | None:
    """The edge to a node's output. For a reentrant checkpoint, it is the placeholder's edge."""
    if node is None:
        return None
    if type(node) is CHECKPOINT_NODE and PLACEHOLDERS in node.metadata:
        return node.metadata[PLACEHOLDERS][output]  # type: ignore[no-any-return]
    return node, output


def sources(node: Node) -> Iterator[Node]:
    """The nodes that made a node's inputs."""
    limit_recursion(node)
    for source, output in node.next_functions:
        edge = resolve(source, output)
        if edge is not None:
            yield edge[0]


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots lead to, except those of leaves."""
    found = list({node for node in roots if node_id(node) != LEAF})
    seen = {None, *found}
    for node in found:
        limit_recursion(node)
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                if node_id(source) != LEAF:
                    found.append(source)
    return found


def edges_from(nodes: Iterable[Node]) -> list[Edge]:
    """The edges from these nodes to those of their inputs that need a gradient."""
    return [edge for node in nodes for edge in node.next_functions if edge[0] is not None]


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """The leaf tensors, such as parameters, that these nodes take directly."""
    sources = {source for node in nodes for source, _ in node.next_functions if source is not None}
    ends = (source for source in sources if node_id(source) == LEAF)
    return [each.variable for each in ends if hasattr(each, "variable")]
