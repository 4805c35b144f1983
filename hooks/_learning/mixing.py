"""Finds an operation that mixes the samples of a batch: a reshape, a softmax or attention."""

import itertools
import math

import torch
from torch import Tensor

from .._base.private import Node, base_of, gradient_metadata, node_id
from .._graph.nodes import Edge, key_at
from .._signals.side_backward import SideBackward, path_between
from .loss_graph import RESHAPES, edges_of, name_of, nodes_near, shape_at, skip

_NEAR = 80  # nodes from the prediction


def find_reshape(root: Node) -> str | None:
    """Describes a `view` or `reshape` near the loss that should be a transpose, if any."""
    for node in nodes_near(root):
        is_reshape = name_of(node) in ("View", "UnsafeView", "ReshapeAlias")
        if is_reshape and (words := _swap(shape_at(edges_of(node)[0]), shape_at((node, 0)))):
            return words
    return None


def find_reshaped_input(x: Tensor) -> str | None:
    """Like `find_reshape`, for a layer's input. Reads the view's base, as data has no graph."""
    base = base_of(x)
    if base is None or x.dim() != 3 or not (x.is_contiguous() and base.is_contiguous()):
        return None
    if base.dim() not in (2, 3) or base.numel() < x.numel():
        return None
    # The base may be the whole dataset, of which the batch is a slice.
    return _swap((x.shape[1], *base.shape[1:], 1)[:3], tuple(x.shape))


def _swap(before: tuple[int, ...], after: tuple[int, ...]) -> str | None:
    if len(before) != 3 or before[0] == before[1] or min(before[:2]) < 2:
        return None
    a, b, features = before
    is_swapped = after in ((b, a, features), (b, a * features))
    return f"a reshape from {list(before)} to {list(after)}" if is_swapped else None


def find_mixing(prediction: Edge) -> dict[str, Tensor]:
    """For each softmax or attention near the prediction, whether it mixes samples.

    The first and the last element of the prediction are backpropagated separately. They belong to
    different samples in any layout, if the batch has several. An operation mixes samples if the two
    gradients first overlap there.
    """
    near = set(itertools.islice(nodes_near(prediction[0]), _NEAR))
    mixers = {node: words for node in near if (words := _may_mix(node))}
    shape = shape_at(prediction)
    if not mixers or math.prod(shape[:-1] or shape) < 2:
        return {}
    beyond = {source for node in near for source, _ in edges_of(node)} - near
    path = path_between([prediction[0]], lambda edge: edge[0] in mixers, 0, beyond)
    nodes = sorted({*path, *mixers}, key=node_id, reverse=True)
    ends = {key_at(*edge) for node in mixers for edge in edges_of(node)}
    first, last = SideBackward(nodes, ends), SideBackward(nodes, ends)
    like = gradient_metadata(prediction[0])[prediction[1]]
    if first.refusal(is_checkpointed=False, is_asked_for=False):
        return {}
    for side, at in ((first, 0), (last, -1)):
        seed = torch.zeros(shape, dtype=like.dtype, device=like.device)
        seed.view(-1)[at].fill_(1)
        side.add(key_at(*prediction), seed)

    def meet_at(edges: list[Edge]) -> Tensor:
        keys = [key_at(*edge) for edge in edges]
        pairs = [(first.grads.get(key), last.grads.get(key)) for key in keys]
        shared = [a.logical_and(b).any() for a, b in pairs if a is not None and b is not None]
        return torch.stack([*shared, seed.new_zeros((), dtype=torch.bool)]).any()

    found: dict[str, Tensor] = {}
    for node in nodes:
        # They may have met by design: in batch normalisation, or at a weight that all samples use.
        before = meet_at([(node, 0), *edges_of(node)]) if node in mixers else None
        first.run(node)
        last.run(node)
        if before is not None:
            found[mixers[node]] = found.get(mixers[node], False) | (
                meet_at(edges_of(node)) > before
            )
    return found


def _may_mix(node: Node) -> str | None:
    name = name_of(node)
    if name == "Softmax":
        return f"a softmax of a tensor of shape {list(shape_at((node, 0)))}"
    weights = node.next_functions[0] if name == "Bmm" else (None, 0)
    if weights[0] is not None and name_of(skip(weights, RESHAPES | {"Expand"})[0]) == "Softmax":
        return "attention"
    return "attention" if name.startswith("ScaledDotProduct") else None
