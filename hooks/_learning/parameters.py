"""Follows a model's parameters from check to check: which get gradients, and which change."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sidecar.terms.learning import Names, Parameters

from .._base.devices import widest_float
from .._base.private import children, is_plain, local_part, norms_of
from .._sites.index import SiteIndex
from .._sites.steps import parameters_of
from .baseline import Array

_NAMED = 12
_SAMPLED_TENSORS, _SAMPLED_VALUES = 24, 128
_CHECKSUMS = 8
_SMALLEST_WEIGHT = 0.01  # a floor for relative changes, since a bias may start at zero
# Checks in a row with no gradient; a zero-initialised last layer blocks it at first.
_FEWEST_CHECKS = 3


class Weight(NamedTuple):
    """A trainable parameter, as a check found it."""

    name: str
    module: str
    is_in_leaf: bool
    """Whether its module has no submodules."""
    has_run: bool | None
    """Its module ran in this step, with gradients on. None if it never has."""


def trainable(index: SiteIndex) -> dict[Weight, Tensor]:
    """A model's trainable parameters, each once. If the model was copied, the last copy's."""
    found = {name: (Weight(name, name, False, None), x.tensor) for name, x in index.tensors.items()}
    for target, path in index.paths.items():
        has_run = None if target.last_called < 0 else target.last_called >= index.since
        is_leaf = target.module is not None and not children(target.module)
        for key, tensor in parameters_of(target).items():
            name = key if path == index.whole else f"{path}.{key}"
            found[name] = Weight(name, path, is_leaf, has_run), tensor
    pairs = {
        id(tensor): (weight, tensor) for weight, tensor in found.values() if _is_trained(tensor)
    }
    return dict(pairs.values())


def _is_trained(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
        return False
    return tensor.requires_grad and tensor.is_leaf and is_plain(local_part(tensor))


def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor's norm, in order. In float64, a change of any element changes it."""
    values = (local_part(x.coalesce().values() if x.is_sparse else x) for x in tensors)
    return [
        torch.stack([*norms_of(list(some), dtype=widest_float(device))])
        for device, some in itertools.groupby(values, lambda tensor: tensor.device)
    ]


class Snapshot:
    """The parameters after one pass. `tensors` are what must be brought to the host."""

    def __init__(self, found: dict[Weight, Tensor], is_complete: bool, step: int) -> None:
        """`is_complete` is False after `autograd.grad`, which leaves `.grad` as it was."""
        self.weights, self.is_complete, self.step = list(found), is_complete, step
        grads = {w.name: x.grad for w, x in found.items() if x.grad is not None and is_complete}
        self.with_grad = list(grads)
        values = [local_part(x.detach()) for x in found.values()]
        dense = [x for x in values if x.is_contiguous() and x.numel()]
        dense = [x for x in dense if x.device == dense[0].device]
        chosen = dense[:: 1 + len(dense) // _SAMPLED_TENSORS]
        samples = [x.view(-1)[:: 1 + x.numel() // _SAMPLED_VALUES] for x in chosen]
        self.sizes = [len(sample) for sample in samples]
        self.tensors = [torch.cat(samples or [torch.zeros(0)]), *norms([*values, *grads.values()])]


@dataclass(slots=True)
class _History:
    """What the checks have seen of one parameter."""

    norm: float
    has_changed: bool = False
    with_gradient: int = 0
    """Checks at which its gradient was not zero."""
    without: int = 0
    """How many checks in a row, up to now, its module ran but it got no gradient."""
    has_zeros: bool = False


class ParameterHistory:
    """Sums up the snapshots of one model."""

    def __init__(self) -> None:
        self.rates: dict[str, float] = {}
        """By name, the learning rate of each parameter with which an optimizer has stepped."""
        self._histories: dict[str, _History] = {}
        self._last: tuple[int, Array] | None = None

    def add(self, snapshot: Snapshot, arrays: list[Array], has_peers: bool) -> Parameters:
        """Adds a snapshot and returns the summary so far. `arrays` are its tensors in numpy."""
        weights, (sample, *parts) = snapshot.weights, arrays
        all_norms = [norm for part in parts for norm in part.tolist()]
        grads = dict(zip(snapshot.with_grad, all_norms[len(weights) :], strict=True))
        for weight, norm in zip(weights, all_norms, strict=False):
            history = self._histories.setdefault(weight.name, _History(norm))
            is_still, grad = norm == history.norm, grads.get(weight.name)
            history.norm, history.has_changed = norm, history.has_changed or not is_still
            history.with_gradient += bool(grad)
            # A gradient may come at other steps, or be used and freed in a hook.
            if grad or (grad is None and not is_still):
                history.without = 0
            elif weight.has_run and snapshot.is_complete:
                history.without, history.has_zeros = history.without + 1, grad is not None
        rates = [self.rates[each.name] for each in weights if each.name in self.rates]
        report = Parameters(len(weights), max(rates, default=None), self._speed(snapshot, sample))
        self._name_unchanged(report, weights)
        self._name_unreached(report, weights, is_cut_off=not (grads or snapshot.step))
        if has_peers:
            report.checksums = [float(sample[k::_CHECKSUMS].sum()) for k in range(_CHECKSUMS)]
        return report

    def _speed(self, snapshot: Snapshot, sample: Array) -> float | None:
        last, self._last = self._last, (snapshot.step, sample)
        if last is None or len(last[1]) != len(sample) or snapshot.step == last[0]:
            return None
        ends = np.cumsum(snapshot.sizes)[:-1]
        moved = [
            np.sqrt(np.mean((now - was) ** 2) / max(np.mean(was**2), _SMALLEST_WEIGHT**2))
            for was, now in zip(np.split(last[1], ends), np.split(sample, ends), strict=True)
            if (now != was).any()
        ]
        return float(np.median(moved)) / (snapshot.step - last[0]) if moved else 0.0

    def _name_unchanged(self, report: Parameters, weights: list[Weight]) -> None:
        histories = {weight: self._histories[weight.name] for weight in weights}
        stuck = [w for w, x in histories.items() if x.with_gradient > 1 and not x.has_changed]
        if any(history.has_changed for history in histories.values()):
            # Other weights change. So if this one has a learning rate, its updates were just too
            # small to show.
            stuck = [weight for weight in stuck if not self.rates.get(weight.name)]
        if not stuck:
            return
        report.never_updated = shorten(stuck, weights)
        rates = [self.rates.get(weight.name) for weight in stuck]
        if None in rates:
            report.never_updated_why = "left out" if self.rates else "no step"
        else:
            report.never_updated_why = "no effect" if any(rates) else "zero rate"

    def _name_unreached(self, report: Parameters, weights: list[Weight], is_cut_off: bool) -> None:
        """Adds the modules that get no gradient to the report.

        `is_cut_off`: no backward pass has reached the model, so this is its only check.
        """
        modules: dict[str, list[_History]] = {}
        for weight in weights:
            modules.setdefault(weight.module, []).append(self._histories[weight.name])
        optimised = {
            w.module: w.has_run for w in weights if w.is_in_leaf and self.rates.get(w.name)
        }
        fewest = 1 if is_cut_off else _FEWEST_CHECKS
        cut = [name for name in optimised if all(x.without >= fewest for x in modules[name])]
        idle = [
            name
            for name, has_run in optimised.items()
            if has_run is None and not any(x.with_gradient or x.has_changed for x in modules[name])
        ]
        report.no_gradient, report.idle = _names(cut), _names(idle)
        report.only_zeros = any(history.has_zeros for name in cut for history in modules[name])
        if cut or idle:
            order = list(modules)
            later = order[order.index((cut or idle)[-1]) + 1 :]
            reached = (
                n for n in later if any(x.with_gradient and not x.without for x in modules[n])
            )
            report.reached = next(reached, None)


def shorten(some: list[Weight], weights: list[Weight]) -> Names:
    """Names some parameters. If they include all of a module's, the module is named instead."""
    chosen, total = (Counter(each.module for each in group) for group in (some, weights))
    whole = {
        each.module
        for each in some
        if each.is_in_leaf and chosen[each.module] == total[each.module]
    }
    return _names([each.module if each.module in whole else each.name for each in some])


def _names(names: list[str]) -> Names:
    unique = list(dict.fromkeys(names))
    return Names(unique[:_NAMED], len(unique))
