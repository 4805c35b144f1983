"""Collects the measurements of one health check. A failure at one site does not stop the rest."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors
from sidecar.terms.health import Skipped

from .._base.devices import send, with_float64
from .._base.options import Scale
from .._recording.payload import Measure
from .._replay.scan import plain_maths
from .._signals.blocks import SignalBlock
from .._signals.collector import Collector, SitePass
from .._sites.site import Site

_log = logging.getLogger("sidecar.health")


class _Rows(NamedTuple):
    samples: Tensor
    values: Tensor
    first_lag: int | None


class Check:
    """Receives a health check's measurements, as the sink of its `Tape`."""

    statistics = False
    entering = False

    def __init__(self, scale: Scale, is_measuring: bool) -> None:
        self.scale = scale
        self.is_measuring = is_measuring
        """False on a step whose inputs are only kept, for a check that follows."""
        self._rows: dict[tuple[str, str], _Rows] = {}

    def add(self, block: SignalBlock) -> None:
        """Does nothing, as a check stores no signal."""

    def note_approximate(self, approximate: Tensor | bool) -> None:
        """Does nothing, as a check's results are valid under any dropout masks."""

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Does nothing, as a check stores no signal."""

    def report(
        self,
        sites: Sequence[str],
        name: str,
        values: Tensor | float,
        samples: Tensor | int = 1,
        first_lag: int | None = None,
    ) -> None:
        """Stores a measurement: `[sites]`, or `[sites, lags]` from `first_lag` on.

        A value with no samples is not stored. Numbers in place of tensors are for a single site.
        """
        if not isinstance(values, Tensor):
            values = _constant(values, torch.device("cpu"))
        if not isinstance(samples, Tensor):
            samples = _constant(samples, values.device)
        values = values.float().reshape(len(sites), -1)
        samples = samples.float().reshape(len(sites), -1).expand_as(values)
        for site, counts, row in zip(sites, samples, values, strict=True):
            self._rows[site, name] = _Rows(counts, row, first_lag)

    def measures(self) -> list[Measure]:
        """Returns all that was reported, joined into one tensor for each device."""
        found = []
        for device in {rows.values.device for rows in self._rows.values()}:
            here = {key: rows for key, rows in self._rows.items() if rows.values.device == device}
            samples, values, first_lags = zip(*here.values(), strict=True)
            table = with_float64(torch.stack((torch.cat(samples), torch.cat(values)), 1)).double()
            parts = zip(here, table.split(list(map(len, values))), first_lags, strict=True)
            found += [Measure(*key, rows, first_lag) for key, rows, first_lag in parts]
        return found

    def guarded(self, sites: Sequence[str], measure: Callable[..., None], *args: Any) -> None:
        """Runs a measurement with autograd and autocast off. A failure is reported, not raised."""
        try:
            plain_maths(measure, *args)
        except own_errors():
            self.fail(sites)

    def fail(self, sites: Sequence[str]) -> None:
        """Reports the exception that is being handled. The diagnosis makes a note of it."""
        _log.debug("the health check of %s failed", ", ".join(sites), exc_info=True)
        for site in sites:
            self.report([site], Skipped.FAILED, 1)


@lru_cache(maxsize=256)
def _constant(number: float, device: torch.device) -> Tensor:
    return send(number, torch.float32, device)


class HealthCollector(Collector):
    """The base class of collectors that measure one site in a health check."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        assert isinstance(at.sink, Check)
        self.check, self.sites = at.sink, [at.site.name]
        self.has_failed = False
        """Whether one of this collector's hooks raised."""

    def report(self, name: str, value: Tensor | float, samples: Tensor | int = 1) -> None:
        """Stores a measurement that has one value for the whole site."""
        self.check.report(self.sites, name, value, samples)

    def listen(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        """Like `SitePass.listen`, but a failure does not spoil the step's record."""

        def attempt(*grads: Any) -> None:
            if not self.has_failed:
                try:
                    hook(*grads)
                except own_errors():
                    self.has_failed = True
                    self.check.fail(self.sites)

        self.at.listen(register, attempt)
