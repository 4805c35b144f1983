"""Checks the loss of one backward pass. It reads the graph near the loss, and changes nothing."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from sidecar.terms.guards import own_errors
from sidecar.terms.learning import Loss

from .._base.options import Scale
from .._base.private import Node, hidden_from_modes, is_plain
from .._base.private_nodes import saved_tensor
from .._graph.backward import BackwardPass
from .._replay.scan import plain_maths
from . import leak, mixing
from .baseline import Array, NoTargets, TargetPool, TermInfo, measure, prediction_and_target
from .first_inputs import FirstInputs, is_state
from .loss_graph import (
    Term,
    find_broadcast,
    find_probabilities,
    find_terms,
    is_across_classes,
    last_operation,
    name_of,
    nodes_near,
    shape_at,
    skip,
)

_MOST_TERMS = 3
_MOST_VALUES = 1 << 22  # in a tensor that is copied whole, which happens once
_STATE = "state of "
_LAYERS = ("Addmm", "Mm", "Add", "Convolution", "Sigmoid", "Tanh")


class LossCheck:
    """Created before a backward pass, during which it collects `tensors` for `result`."""

    def __init__(self, backward: BackwardPass, scale: Scale, inputs: FirstInputs | None) -> None:
        """`inputs` are given at the first check, which also looks for leaks and mixed samples."""
        self._loss = Loss()
        self._terms: dict[str, TermInfo] = {}
        self._mixers: list[str] = []
        self._has_head_per_timestep = False
        self.tensors: dict[str, list[Any]] = {}
        self.failure: Exception | None = None
        self._remove_later = backward.remove_later
        root, *others = backward.outputs
        if others or not (isinstance(root, Tensor) and is_plain(root) and root.numel() == 1):
            return
        self.tensors["value"] = [root.detach().reshape(()), 1.0 if scale is None else scale]
        if root.grad_fn is None:
            return
        terms, self._loss.is_whole = find_terms(root.grad_fn)
        if terms:
            self._loss.is_sampled = len(terms) > _MOST_TERMS
            top = skip((root.grad_fn, 0), {"Mul", "Div", "Mean", "Sum", "ToCopy"})[0]
            self._loss.has_square_root = name_of(top) == "Sqrt"
            self._read_terms(terms[:: 1 + (len(terms) - 1) // _MOST_TERMS])
        if inputs is not None:
            self._read_model(root.grad_fn, terms[0] if terms else None, inputs)

    def _read_terms(self, terms: list[Term]) -> None:
        loss, first = self._loss, terms[0]
        loss.kind, loss.broadcast = first.kind, find_broadcast(first)
        loss.probabilities = find_probabilities(first)
        if not is_across_classes(first):
            loss.mixed_by = f"a log_softmax along axis {first.class_axis}, not along the classes"
        elif first.kind in ("binary", "regression") or name_of(first.node) == "LogSoftmax":
            last = last_operation(first)
            loss.is_direct, loss.is_bounded = last in _LAYERS, last in ("Sigmoid", "Tanh")
            for number, term in enumerate(terms):
                self._terms[f"term {number}"] = TermInfo.of(term)
                self._keep(f"term {number}", term.node, partial(measure, term))

    def _read_model(self, root: Node, term: Term | None, inputs: FirstInputs) -> None:
        loss = self._loss
        loss.mixed_by = loss.mixed_by or inputs.reshape() or mixing.find_reshape(root)
        self.tensors |= {_STATE + path: blocks for path, blocks in inputs.possible_states().items()}
        if term is None or not self._terms:
            return
        if inputs.is_batch() and not (loss.mixed_by or loss.probabilities or loss.broadcast):
            mixes = mixing.find_mixing(term.prediction)
            self._mixers, self.tensors["mixes"] = list(mixes), list(mixes.values())
        self._keep("targets", term.node, partial(_targets, term))
        embedding = next((n for n in nodes_near(term.node) if name_of(n) == "Embedding"), None)
        tokens = None if embedding is None else saved_tensor(embedding, "indices")
        if tokens is not None and term.kind == "classes":
            self._keep("tokens", embedding, partial(_tokens, tokens))
        elif (sequence := inputs.sequence()) is not None and sequence.numel() <= _MOST_VALUES:
            self.tensors["sequence"] = [sequence]
            self._has_head_per_timestep = _reads_every_timestep(term, sequence)

    def _keep(self, key: str, node: Node, read: Callable[[Tensor], list[Tensor]]) -> None:
        """Hooks a node, to store `read(gradient)` in `tensors[key]` during the user's pass."""

        def hook(grads: tuple[Tensor | None, ...]) -> None:
            try:
                if grads[0] is not None and is_plain(grads[0]):
                    self.tensors[key] = hidden_from_modes(
                        plain_maths, lambda g: read(g.detach()), grads[0]
                    )
            except own_errors() as error:
                self.failure = error

        self._remove_later(node.register_prehook(hook))

    def result(self, arrays: dict[str, list[Array]], pool: TargetPool) -> Loss:
        """Returns what the check found. `arrays` are `tensors`, copied to numpy."""
        loss = self._loss
        if "value" not in arrays or not (scale := float(arrays["value"][1])):
            return loss
        mixers = itertools.compress(self._mixers, arrays.get("mixes", ()))
        loss.mixed_by = next(mixers, loss.mixed_by)
        states = (
            key for key in arrays if key.startswith(_STATE) and any(map(is_state, arrays[key]))
        )
        loss.state_cut_at = next((key.removeprefix(_STATE) for key in states), None)
        loss.value = float(arrays["value"][0]) / scale
        try:
            terms = [(info, arrays[key]) for key, info in self._terms.items() if arrays.get(key)]
            scores = [score for term in terms if (score := pool.score(*term)) is not None]
        except NoTargets:
            return replace(loss, kind="other", is_whole=False, broadcast=None)
        if scores and not loss.broadcast:
            loss.part = math.fsum(each.part for each in scores) / scale
            loss.baseline = math.fsum(each.baseline for each in scores) / scale
            loss.target_size, loss.prediction_size = scores[0][2:4]
            loss.targets_are_ones = any(each.targets_are_ones for each in scores)
        if not (targets := arrays.get("targets")):
            return loss
        if arrays.get("tokens") and leak.tokens_leak(*targets, *arrays["tokens"]):
            loss.leak = "tokens"
        elif "sequence" in arrays:
            where = leak.values_leak(targets[0], arrays["sequence"][0], loss.kind == "classes")
            loss.leak = where if where == "last" or self._has_head_per_timestep else None
        return loss


def _targets(term: Term, grad: Tensor) -> list[Tensor]:
    """Returns a term's targets. For classes it adds their weights, which are zero if ignored."""
    if term.kind == "classes":
        weights, classes = grad.min(term.class_axis)
        return [classes, weights.float()]
    pair = prediction_and_target(term)
    return [] if pair is None or pair[1].numel() > _MOST_VALUES else [pair[1].float()]


def _tokens(tokens: Tensor, grad: Tensor) -> list[Tensor]:
    return [tokens, grad[..., :64].float()]


def _reads_every_timestep(term: Term, sequence: Tensor) -> bool:
    """Whether the last layer has a row for each timestep. An autoencoder's may have one for all."""
    products = (node for node in nodes_near(term.node) if name_of(node) in ("Addmm", "Mm"))
    rows = next((shape_at((node, 0))[0] for node in products), None)
    return rows == math.prod(sequence.shape[:2])
