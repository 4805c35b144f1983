"""A site that cannot be measured costs neither the other sites nor the step's statistics."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sidecar.terms.guards import own_errors
from sidecar.terms.health import Skipped

from .._replay.scan import plain_maths
from .._signals.collector import SitePass
from .measures import HealthSink, measure

_log = logging.getLogger("sidecar.health")


def skip(at: SitePass, reason: Skipped) -> None:
    """Reports, once, that something was not measured. The diagnosis makes a note of it."""
    if not was_skipped(at, reason):
        measure(at, reason, torch.ones((), device="cpu"), 1)


def was_skipped(at: SitePass, reason: Skipped) -> bool:
    """Whether `skip` has been called for this site and reason."""
    assert isinstance(at.sink, HealthSink)
    return any(each[:2] == (at.site.name, reason) for each in at.sink.measures)


def _fail(at: SitePass) -> None:
    _log.debug("the health check of %s failed", at.site.name, exc_info=True)
    skip(at, Skipped.FAILED)


@contextmanager
def guarded(at: SitePass) -> Iterator[None]:
    """Runs a measurement with autograd and autocast off, and reports a failure as skipped."""
    try:
        with plain_maths():
            yield
    except own_errors():
        _fail(at)


class GuardedPass(SitePass):
    """The failure of one of its hooks stops its other hooks, and does not spoil the pass."""

    has_failed = False

    def listen(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        def attempt(*grads: Any) -> None:
            if not self.has_failed:
                try:
                    hook(*grads)
                except own_errors():
                    object.__setattr__(self, "has_failed", True)
                    _fail(self)

        super().listen(register, attempt)
