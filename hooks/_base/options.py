"""The arguments that `capture`, `watch` and `steer` share, checked."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sidecar.terms.signals import split

Names: TypeAlias = str | Iterable[str]
Dims: TypeAlias = Mapping[str, int] | int | None
LossScale: TypeAlias = float | Callable[[], float | Tensor] | None
Scale: TypeAlias = float | Tensor | None


@dataclass(frozen=True, slots=True)
class Options:
    time_dim: Mapping[str, int] = field(default_factory=dict)
    batch_dim: Mapping[str, int] = field(default_factory=dict)
    loss_scale: LossScale = None

    @classmethod
    def of(cls, time_dim: Dims, batch_dim: Dims, loss_scale: LossScale) -> "Options":
        if loss_scale is not None and not callable(loss_scale):
            loss_scale = _checked_scale(loss_scale)
        options = cls(_dims("time_dim", time_dim), _dims("batch_dim", batch_dim), loss_scale)
        for site, axis in options.time_dim.items():
            if options.batch_dim.get(site) == axis:
                raise ValueError(f"time_dim and batch_dim of {site!r} are both {axis}")
        return options

    def dims(self, site: str) -> tuple[int | None, int | None]:
        return _lookup(self.time_dim, site), _lookup(self.batch_dim, site)

    def scale(self, detected: Callable[[], Tensor | None]) -> Scale:
        if self.loss_scale is None:
            scale: Scale = detected()
        else:
            scale = self.loss_scale() if callable(self.loss_scale) else self.loss_scale
        if isinstance(scale, Tensor):
            return scale.detach().to(torch.float32, copy=True).reshape(())
        return None if scale is None else _checked_scale(scale)


def site_patterns(sites: Names) -> tuple[str, ...]:
    patterns = split(sites)
    if not patterns:
        raise ValueError("no site was given. Name a module by its path, such as 'rnn'")
    return patterns


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return int(value)


def _checked_scale(scale: Any) -> float:
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"loss_scale must be a number or a callable that gives one, not {scale!r}")
    if not 0 < float(scale) < math.inf:
        raise ValueError(f"loss_scale must be positive and finite, not {scale}")
    return float(scale)


def _dims(name: str, dims: Any) -> dict[str, int]:
    given = {} if dims is None else dims if isinstance(dims, Mapping) else {"*": dims}
    if not all(isinstance(site, str) and type(axis) is int for site, axis in given.items()):
        raise TypeError(f"{name} must map sites to axes, as in {name}={{'fc': 0}}, not {dims!r}")
    return dict(given)


def _lookup(dims: Mapping[str, int], site: str) -> int | None:
    if site in dims:
        return dims[site]
    return next((axis for pattern, axis in dims.items() if fnmatchcase(site, pattern)), None)
