"""Compares a term of the loss with what the best constant prediction would get.

A term is one call of a loss function, such as `mse_loss`, found in the autograd graph.
The gradient that arrives at a term gives the weight of each of its elements. So masks, reductions,
`ignore_index`, label smoothing and a division for accumulation need no case of their own.
Recent targets are pooled in memory, as one batch has too few. They are never written to disk.
"""

from collections import deque
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.private_nodes import saved_tensor, saved_value
from .._graph.nodes import Edge
from .loss_graph import RESHAPES, Term, edges_of, name_of, shape_at, skip

Array: TypeAlias = np.ndarray[Any, Any]
_ROWS, _COLUMNS = 256, 64  # at most this many rows and columns of a term are read
_POOLED = 32  # the pool holds the targets of this many recent terms
_FEWEST_ROWS = 16  # with fewer rows, all columns share one constant
_TINY = 1e-7


class Score(NamedTuple):
    """What a term adds to the loss, and what it would add with a constant prediction."""

    part: float
    baseline: float
    target_size: float | None = None
    """The targets' root mean square, to one digit. Likewise `prediction_size`."""
    prediction_size: float | None = None
    targets_are_ones: bool = False


class NoTargets(Exception):
    """Raised if a term's elements have unequal or negative weights, as in a policy's loss."""


class TermInfo(NamedTuple):
    """The facts about a term that are needed to score it after its graph is freed."""

    name: str
    elements: int
    threshold: float
    """The `delta` or `beta` at which a Huber or smooth L1 loss turns from quadratic to linear."""
    has_class_weights: bool

    @classmethod
    def of(cls, term: Term) -> "TermInfo":
        node = term.node
        shape = shape_at((node, 0) if term.is_by_hand else term.prediction)
        threshold = saved_value(node, "beta", saved_value(node, "delta", 0.0))
        is_weighted = term.nll is not None and saved_tensor(term.nll, "weight") is not None
        return cls(name_of(node), int(np.prod(shape)), threshold, is_weighted)


def measure(term: Term, grad: Tensor) -> list[Tensor]:
    """Returns the tensors that `TargetPool.score` needs, or none if they are not available."""
    node = term.node
    if name_of(node) == "LogSoftmax":
        # Its gradient is minus the weighted, one-hot targets.
        if (log_probabilities := saved_tensor(node, "result")) is None or not grad.dim():
            return []
        by_class = grad.movedim(term.class_axis, -1)[None]
        mass = by_class.sum(tuple(range(grad.dim())), dtype=torch.float32)
        part = (grad * log_probabilities).nansum(dtype=torch.float32)
        return [part, mass, by_class.sum(-1, dtype=torch.float32)]
    pair = prediction_and_target(term) if term.kind in ("binary", "regression") else None
    if pair is None or not pair[0].numel():
        return []
    if saved_value(node, "reduction") == 1:  # the mean
        grad = grad / pair[0].numel()
    factors = [saved_tensor(node, name) for name in ("weight", "pos_weight")]
    one = grad.new_ones(())
    tensors = torch.broadcast_tensors(*pair, grad, *(one if x is None else x for x in factors))
    return [torch.stack([_sample(each) for each in tensors]).float()]


def _sample(tensor: Tensor) -> Tensor:
    table = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    return table[:: 1 + (len(table) - 1) // _ROWS, :: 1 + (table.shape[1] - 1) // _COLUMNS]


def prediction_and_target(term: Term) -> tuple[Tensor, Tensor] | None:
    """The two tensors that an elementwise loss compares."""
    is_swapped = term.comparison.next_functions[0][0] is None
    first = saved_tensor(term.node, "self")
    second = (
        _linear_output(term.prediction) if term.is_by_hand else saved_tensor(term.node, "target")
    )
    if first is None or second is None or first.is_complex():
        return None
    if not term.is_by_hand:
        return (second, first) if is_swapped else (first, second)
    return second, second + first if is_swapped else second - first


def _linear_output(edge: Edge) -> Tensor | None:
    """Recomputes a linear layer's prediction, as autograd does not save it for `pred - target`."""
    node = skip(edge, RESHAPES)[0]
    name, edges = name_of(node), edges_of(node)
    addends = node.next_functions[: 1 if name == "Addmm" else 2]
    sources = [skip(each, {"ToCopy"})[0] for each in addends if each[0] is not None]
    bias = next((each.variable.detach() for each in sources if hasattr(each, "variable")), None)
    product = None
    if name == "Add" and bias is not None:
        product = _linear_output(edges[0])
    elif name == "Mm" or (name == "Addmm" and bias is not None):
        x, weight = (
            saved_tensor(node, "self" if name == "Mm" else "mat1"),
            saved_tensor(node, "mat2"),
        )
        product = None if x is None or weight is None else x @ weight
    if product is None:
        return None
    return (product if bias is None or name == "Mm" else product + bias).reshape(shape_at(edge))


class TargetPool:
    """The targets of one model's recent checks."""

    def __init__(self) -> None:
        self._counts: deque[Array] = deque(maxlen=_POOLED)
        self._values: deque[tuple[Array, Array]] = deque(maxlen=_POOLED)

    def score(self, info: TermInfo, arrays: list[Array]) -> Score | None:
        """Adds a term's targets to the pool, and scores it. None if it is empty or not finite."""
        if not all(np.isfinite(each).all() for each in arrays):
            return None
        if info.name == "LogSoftmax":
            return self._score_classes(info, float(arrays[0]), -arrays[1], -arrays[2])
        return self._score_elements(info, *arrays[0])

    def _score_classes(self, info: TermInfo, part: float, mass: Array, rows: Array) -> Score | None:
        if not (count := _counted(rows, may_differ=info.has_class_weights)):
            return None
        self._counts.append(np.maximum(mass, 0) * count / mass.sum())
        counts = np.sum([each for each in self._counts if len(each) == len(mass)], axis=0)
        surprise = -np.log(np.maximum(counts / counts.sum(), _TINY))
        # An entropy from few targets is too low. This is Miller and Madow's correction.
        bias = max(int((counts > 0.5).sum()) - 1, 0) / (2 * counts.sum())
        return Score(part, float(mass @ (surprise + bias)))

    def _score_elements(
        self,
        info: TermInfo,
        guess: Array,
        target: Array,
        grad: Array,
        weight: Array,
        positive: Array,
    ) -> Score | None:
        if not _counted(grad, may_differ=False):
            return None
        used, guessed = target[grad > 0], guess[grad > 0]
        are_ones = used.size > 1 and used[0] > 0 and np.ptp(used) < 1e-4 * used[0]
        # Round to one digit: with a batch of one, the exact value would reveal the user's data.
        sizes = [float(f"{np.sqrt(np.mean(each**2)):.0e}") for each in (used, guessed)]
        # Rewrite BCE's `pos_weight` as an equivalent element weight and adjusted target.
        boost = 1 + (positive - 1) * target
        target, weight = (
            positive * target / boost,
            grad * weight * boost * info.elements / grad.size,
        )
        if info.name.endswith("WithLogits"):
            guess = 1 / (1 + np.exp(-guess))
        constant = self._best_constant(info, target, weight)
        part, baseline = (float((weight * _loss(info, x, target)).sum()) for x in (guess, constant))
        return Score(part, baseline, sizes[0], sizes[1], bool(are_ones))

    def _best_constant(self, info: TermInfo, target: Array, weight: Array) -> Array:
        """The best constant for each column: the pooled targets' mean, or for L1 their median."""
        self._values.append((target, weight / weight.max()))
        alike = [pair for pair in self._values if pair[0].shape[1] == target.shape[1]]
        targets, weights = (np.concatenate(each) for each in zip(*alike, strict=True))
        if len(targets) < _FEWEST_ROWS:
            targets, weights = targets.reshape(-1, 1), weights.reshape(-1, 1)
        # Iteratively reweighted least squares, which approaches the Huber or L1 minimiser.
        pull, is_mean = weights, info.name.startswith(("Mse", "Pow", "Binary"))
        for _ in range(1 if is_mean else 12):
            constant = (targets * pull).sum(0) / np.maximum(pull.sum(0), 1e-300)
            pull = weights / np.maximum(np.abs(targets - constant), info.threshold or _TINY)
        return np.asarray(constant)


def _counted(weights: Array, may_differ: bool) -> int:
    """Counts non-zero weights. Raises NoTargets if negative, or unequal without `may_differ`."""
    used = weights[weights != 0]
    if used.size and (used.min() < 0 or not (may_differ or used.max() < 1.05 * used.min())):
        raise NoTargets
    return int(used.size)


def _loss(info: TermInfo, guess: Array, target: Array) -> Array:
    """The loss of each element."""
    if info.name.startswith("BinaryCrossEntropy"):
        guess = np.clip(guess, _TINY, 1 - _TINY)
        return np.asarray(-target * np.log(guess) - (1 - target) * np.log1p(-guess))
    error, bend = np.abs(guess - target), info.threshold
    if info.name in ("MseLoss", "Pow"):
        return np.asarray(error**2)
    smooth = np.where(error < bend, error**2 / (2 * bend or 1), error - bend / 2)
    return np.asarray(smooth * bend if info.name == "HuberLoss" else smooth)
