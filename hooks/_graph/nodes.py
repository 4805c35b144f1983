"""Reading the autograd graph."""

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
"""In the metadata of a node that hands its first input into or out of a compiled graph's copy."""
PLACEHOLDERS = "sidecar.stand_ins"
"""In the metadata of a reentrant checkpoint's node: the edge that stands in for each output."""


_SOURCES = "sidecar.sources"
_CAST = "ToCopyBackward0"
_coin = random.Random(0).random
_CHANCE, _NESTING = 1 / 32, 64


def limit_recursion(node: Node) -> None:
    """Call it on each node that Python has seen, or freeing a long graph overflows the C stack.

    Torch frees a graph in a loop, but a node that has a Python object is freed by recursion. Python
    itself frees deeply nested tuples in a loop. So some nodes also hold their sources through such
    tuples, which ends the recursion there. Choosing them at random suits any shape of graph.
    """
    if _coin() < _CHANCE:
        hold_sources(node)


def hold_sources(node: Node) -> None:
    """Makes a node one of those at which `limit_recursion` ends the recursion."""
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
    """The key of an edge's tensor and, of a leaf's cast or a copy of ours, its source's too."""
    if cast_leaf(node) is None and not (node.name() == _CAST and PASSES_ON in node.metadata):
        return (key_at(node, output),)
    return key_at(node, output), key_at(*node.next_functions[0])


def cast_leaf(node: Node) -> Node | None:
    """The leaf that a node only casts. Autocast shares one such node among all calls."""
    if node.name() != _CAST:
        return None
    source = node.next_functions[0][0]
    if source is not None and node_id(source) == LEAF:
        return source
    return None


def resolve(node: Node, output: int) -> Edge | None:
    """An edge, or what stands in for it if it comes out of a reentrant checkpoint."""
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


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    """The leaves that some nodes lead to directly."""
    sources = {source for node in nodes for source, _ in node.next_functions if source is not None}
    ends = (source for source in sources if node_id(source) == LEAF)
    return [each.variable for each in ends if hasattr(each, "variable")]
