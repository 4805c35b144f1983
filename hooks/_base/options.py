"""Checks and holds the arguments that `capture`, `watch` and `steer` share."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import split

Names: TypeAlias = str | Iterable[str]
"""Names or patterns, in a list or separated by commas."""
Dims: TypeAlias = Mapping[str, int] | int | None
"""An axis for each site pattern, or one axis for all sites."""
LossScale: TypeAlias = float | Callable[[], float | Tensor] | None
"""The `loss_scale` argument. None means that of the GradScaler in use, if any."""
Scale: TypeAlias = float | Tensor | None
"""The loss scale of one backward pass. None means that the loss was not scaled."""


@dataclass(frozen=True, slots=True)
class Options:
    """How to read a model's gradients: where their axes are, and how the loss was scaled."""

    time_dim: Mapping[str, int] = field(default_factory=dict)
    batch_dim: Mapping[str, int] = field(default_factory=dict)
    loss_scale: LossScale = None
    loops: bool = True
    """Whether to look for loops that have no cell module."""

    @classmethod
    def of(cls, time_dim: Dims, batch_dim: Dims, loss_scale: LossScale, loops: bool) -> "Options":
        """Checks the arguments as the user gave them."""
        if loss_scale is not None and not callable(loss_scale):
            loss_scale = _checked_scale(loss_scale)
        options = cls(
            _dims("time_dim", time_dim), _dims("batch_dim", batch_dim), loss_scale, bool(loops)
        )
        for site, axis in options.time_dim.items():
            if options.batch_dim.get(site) == axis:
                raise UsageError(f"time_dim and batch_dim of {site!r} are both {axis}")
        return options

    def dims(self, site: str) -> tuple[int | None, int | None]:
        """The `time_dim` and `batch_dim` of a site, each None if it was not given."""
        return _lookup(self.time_dim, site), _lookup(self.batch_dim, site)

    def scale(self, detected: Callable[[], Scale]) -> Scale:
        """The loss scale now: the user's if they gave one, else what `detected` finds."""
        scale: Scale
        if self.loss_scale is None:
            scale = detected()
        elif callable(self.loss_scale):
            scale = self.loss_scale()
        else:
            scale = self.loss_scale
        if scale is None:
            return None
        if isinstance(scale, Tensor):  # copied, since a GradScaler changes its own in place
            return scale.detach().to(torch.float32, copy=True).reshape(())
        return _checked_scale(scale)


def site_patterns(sites: Names) -> tuple[str, ...]:
    """The patterns in a `sites` argument, of which there must be at least one."""
    patterns = split(sites)
    if not patterns:
        raise UsageError("no site was given. Name a module by its path, such as 'rnn'")
    return patterns


def whole_number(name: str, value: Any, least: int) -> int:
    """Checks that the argument called `name` is an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise UsageError(f"{name} must be {least} or more, not {value}")
    return int(value)


def _checked_scale(scale: Any) -> float:
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"loss_scale must be a number or a callable that gives one, not {scale!r}")
    if not 0 < float(scale) < math.inf:
        raise UsageError(f"loss_scale must be positive and finite, not {scale}")
    return float(scale)


def _dims(name: str, dims: Any) -> dict[str, int]:
    """Checks a `time_dim` or `batch_dim` argument, and returns the axis of each site pattern."""
    if dims is None:
        return {}
    given = dims
    if not isinstance(dims, Mapping):
        given = {"*": dims}
    if not all(isinstance(site, str) and type(axis) is int for site, axis in given.items()):
        raise TypeError(f"{name} must map sites to axes, as in {name}={{'fc': 0}}, not {dims!r}")
    return dict(given)


def _lookup(dims: Mapping[str, int], site: str) -> int | None:
    """The axis given under the site's exact name, or else under the first pattern that matches."""
    if site in dims:
        return dims[site]
    for pattern, axis in dims.items():
        if fnmatchcase(site, pattern):
            return axis
    return None
