"""Finds the terms of a loss in the autograd graph, and mistakes that the graph alone reveals."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sidecar.terms.learning import LossKind

from .._base.private import Node, gradient_metadata
from .._base.private_nodes import saved_tensor, saved_value
from .._graph.nodes import Edge, next_edges
from .._signals.safe_nodes import is_function

MOST_NODES = 600
"""The most nodes that a search visits, so that its cost does not grow with the sequence."""
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy"}
"""Operations that keep the elements and their order."""
_LAYOUT = RESHAPES | {"Transpose", "Permute", "T"}
_PICKS = _LAYOUT | {"Select", "Slice", "Index", "MaskedSelect", "Stack", "Cat", "CopySlices"}
_NLL = {"NllLoss", "NllLoss2D"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "Sqrt", "MaskedFill", "Where"}
_AFTER_TERMS = _PICKS | _NLL | _ARITHMETIC | {"Gather"}
_KINDS: dict[str, LossKind] = {
    "LogSoftmax": "classes",
    "BinaryCrossEntropy": "binary",
    "BinaryCrossEntropyWithLogits": "binary",
    "MseLoss": "regression",
    "SmoothL1Loss": "regression",
    "HuberLoss": "regression",
    "CtcLoss": "ctc",
    "CudnnCtcLoss": "ctc",
}


def name_of(node: Node) -> str:
    """`MseLoss` for a node named `MseLossBackward0`. A user's Function may have any name."""
    if is_function(node):
        return "Function"
    return str(node.name()).rpartition("::")[2].partition("Backward")[0]


def shape_at(edge: Edge) -> tuple[int, ...]:
    """The shape of the tensor that an edge leads to."""
    return tuple(gradient_metadata(edge[0])[edge[1]].shape)


def edges_of(node: Node) -> list[Edge]:
    """The edges to those inputs of a node that need a gradient."""
    return [edge for edge in next_edges(node) if edge[0] is not None]


def skip(edge: Edge, names: set[str]) -> Edge:
    """Goes back past operations with these names, by the last input that needs a gradient."""
    for _ in range(MOST_NODES):
        if name_of(edge[0]) not in names:
            break
        edge = edges_of(edge[0])[-1]
    return edge


def nodes_near(root: Node) -> Iterator[Node]:
    """The nodes that a node leads to, nearest first."""
    found, seen = [root], {root}
    for node in found:
        yield node
        for source, _ in edges_of(node):
            if source not in seen and len(found) < MOST_NODES:
                seen.add(source)
                found.append(source)


class Term(NamedTuple):
    """One call of a loss function. For a cross-entropy, `node` is that of its log-softmax."""

    kind: LossKind
    node: Node
    nll: Node | None
    """The `nll_loss` that reads it, if one does."""

    @property
    def is_by_hand(self) -> bool:
        """Whether the term is `(a - b) ** 2` or `(a - b).abs()`, as `l1_loss` also is."""
        return name_of(self.node) in ("Pow", "Abs")

    @property
    def comparison(self) -> Node:
        """The node that takes the prediction and the target."""
        return edges_of(self.node)[0][0] if self.is_by_hand else self.node

    @property
    def prediction(self) -> Edge:
        """The edge to what the model predicted."""
        return edges_of(self.comparison)[0]

    @property
    def class_axis(self) -> int:
        """The axis along which the term's log-softmax was taken."""
        axis: int = saved_value(self.node, "dim")
        return (axis - 2**64 if axis >= 2**63 else axis) % max(len(shape_at((self.node, 0))), 1)


def find_terms(root: Node) -> tuple[list[Term], bool]:
    """The terms of the commonest kind, and whether the loss holds no others."""
    found: list[tuple[Node, Node | None]] = [(root, None)]
    seen, terms = {root}, []
    for node, nll in found:
        name = name_of(node)
        if name in _AFTER_TERMS:
            new = [source for source, _ in edges_of(node) if source not in seen]
            if len(found) < MOST_NODES:
                seen.update(new)
                found += [(source, node if name in _NLL else nll) for source in new]
        elif not _is_penalty(node):
            terms.append(Term(_kind_of(node, nll), node, nll))
    kinds = Counter(term.kind for term in terms if term.kind != "other")
    chosen = [term for term in terms for kind, _ in kinds.most_common(1) if term.kind == kind]
    return chosen, bool(chosen) and len(chosen) == len(terms)


def _is_penalty(node: Node) -> bool:
    """Whether a node's only input is a parameter, as in a weight penalty."""
    sources = (name_of(source) for source, _ in edges_of(node))
    return all(name == "AccumulateGrad" for name in sources) and len(node.next_functions) == 1


def _kind_of(node: Node, nll: Node | None) -> LossKind:
    name = name_of(node)
    if nll is not None:
        return "classes"
    if name == "Abs" or (name == "Pow" and saved_value(node, "exponent") is not None):
        difference = edges_of(node)[0][0]
        is_square = node.name() == "PowBackward0" and saved_value(node, "exponent") == 2
        has_target = name_of(difference) == "Sub" and len(edges_of(difference)) == 1
        return "regression" if has_target and (name == "Abs" or is_square) else "other"
    return _KINDS.get(name, "other") if len(edges_of(node)) == 1 else "other"


def last_operation(term: Term) -> str:
    """The name of the operation that computed the prediction."""
    return name_of(skip(term.prediction, _PICKS | {"Expand"})[0])


def find_probabilities(term: Term) -> list[str] | None:
    """Names the activation and the loss function, if the loss wrongly gets probabilities."""
    name = name_of(term.node)
    if name == "Softmax":
        return ["softmax", "nll_loss"]
    expects_logits = {"LogSoftmax": "cross_entropy", "BinaryCrossEntropyWithLogits": "bce"}
    if name in expects_logits:
        activation = name_of(skip(term.prediction, _PICKS | {"Mean"})[0])
        if activation in ("Softmax", "Sigmoid"):
            return [activation.lower(), expects_logits[name]]
    return None


def find_broadcast(term: Term) -> list[list[int]] | None:
    """Returns the shapes of prediction and loss, if broadcasting enlarged both operands.

    For example, a `[N, 1]` prediction and a `[N]` target give an `[N, N]` loss.
    """
    if term.kind != "regression":
        return None
    own = shape_at(skip(term.prediction, {"Expand", "ToCopy"}))
    full = shape_at((term.comparison, 0) if term.is_by_hand else term.prediction)
    if math.prod(own) == math.prod(full):
        return None
    if term.is_by_hand:  # the target is not saved, but each sample would meet all samples
        padded = (1,) * (len(full) - len(own)) + own
        is_larger = any(now > was and now in own for was, now in zip(padded, full, strict=True))
    else:
        both = [saved_tensor(term.node, name) for name in ("self", "target")]
        target = both[term.node.next_functions[0][0] is not None]
        pairs = () if target is None else zip(target.shape, target.stride(), strict=True)
        is_larger = any(size > 1 and stride == 0 for size, stride in pairs)
    return [list(own), list(full)] if is_larger else None


def is_across_classes(term: Term) -> bool:
    """False for a log-softmax along another axis than that which `nll_loss` takes for classes."""
    if term.nll is None or name_of(term.node) != "LogSoftmax":
        return True
    given = edges_of(term.nll)[0]
    if given[0] is term.node:
        return term.class_axis == min(1, len(shape_at(given)) - 1)
    is_rearranged = skip(given, _LAYOUT)[0] is term.node and len(shape_at(given)) > 1
    return not is_rearranged or shape_at((term.node, 0))[term.class_axis] == shape_at(given)[1]
