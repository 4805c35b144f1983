"""Reading the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import Tensor

from .._base.private import CHECKPOINT_NODE, LEAF, Node, number

Edge: TypeAlias = tuple[Node, int]
Key: TypeAlias = tuple[float, int] | int
"""Names a tensor in the graph without keeping the graph alive: (node, output), or a leaf's id."""
STAND_INS = "sidecar.stand_ins"
CACHED = "sidecar.cached"
CACHED_KINDS: set[type] = set()
"""The types of the nodes that have made a weight under `parametrize.cached`."""


def key_of(tensor: Tensor) -> Key:
    node = tensor.grad_fn
    return id(tensor) if node is None else (number(node), tensor.output_nr)


def key_at(node: Node, output: int) -> Key:
    at = number(node)
    return id(node.variable) if at == LEAF and hasattr(node, "variable") else (at, output)


def cast_leaf(node: Node) -> Node | None:
    """The leaf that a node only casts. Autocast shares one such node among all calls."""
    if node.name() != "ToCopyBackward0":
        return None
    source = node.next_functions[0][0]
    return source if source is not None and number(source) == LEAF else None


def is_weight(node: Node) -> bool:
    """Made once from parameters, and then shared: it says nothing of which call follows which."""
    return cast_leaf(node) is not None or (bool(CACHED_KINDS) and _is_cached(node))


def _is_cached(node: Node) -> bool:
    return type(node) in CACHED_KINDS and CACHED in node.metadata


def through(node: Node, output: int) -> Edge | None:
    """An edge, or what stands in for it if it comes out of a reentrant checkpoint."""
    if type(node) is CHECKPOINT_NODE and STAND_INS in node.metadata:
        return node.metadata[STAND_INS][output]  # type: ignore[no-any-return]
    return None if node is None else (node, output)


def sources(node: Node) -> Iterator[Node]:
    for source, output in node.next_functions:
        edge = through(source, output)
        if edge is not None:
            yield edge[0]


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots lead to, but for leaves."""
    found = list({node for node in roots if number(node) != LEAF})
    seen = {None, *found}
    for node in found:
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                if number(source) != LEAF:
                    found.append(source)
    return found
