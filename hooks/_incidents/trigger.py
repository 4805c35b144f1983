"""Deciding from a step's numbers whether it is an incident."""

import math
import statistics
import sys
from collections import deque
from typing import NamedTuple

from sidecar.terms.causes import SPIKE_FACTOR, WARM_UP_STEPS
from sidecar.terms.incidents import IncidentKind

from .gauge import Reading

_MEDIAN_STEPS = 50
_PEAK_STEPS = 200
# Healthy runs went up to 9.7 times their peak norm, and 2.1 times their peak loss.
_ABOVE_PEAK_NORM, _ABOVE_PEAK_LOSS = 15.0, 4.0
_STEADY = 2.0  # the peak over the median, in a run whose norms have no long tail


class Trip(NamedTuple):
    """A step that is an incident."""

    kind: IncidentKind
    factor: float | None = None
    """Of a spike: its norm over the recent median."""
    is_own: bool = True
    """False if this rank's own gradient was sound, and the all-reduce brought another's."""


class Circumstances(NamedTuple):
    """What decides how a step's numbers are to be read."""

    micro: int
    has_scaler: bool
    is_distributed: bool
    is_chained: bool
    """The pass carries on, by hand, the gradient of an earlier one."""


class _Norms:
    """The recent norms and losses, which say what is usual."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_MEDIAN_STEPS)
        self._ordinary: deque[tuple[float, float]] = deque(maxlen=_PEAK_STEPS)
        """The norm and the size of the loss, of the steps that were no spikes."""

    def spike_factor(self, norm: float, loss: float | None) -> float | None:
        """Notes a finite norm. If it is a spike, returns how many times the median it is."""
        if norm == 0:  # a batch with no loss says nothing of what is usual
            return None
        factor, loss = None, abs(loss or 0.0)
        if len(self._recent) >= WARM_UP_STEPS and norm >= SPIKE_FACTOR * min(self._recent):
            median = statistics.median(self._recent)
            if norm >= SPIKE_FACTOR * median and self._stands_out(norm, loss, median):
                factor = min(norm / median, sys.float_info.max)
        self._recent.append(norm)
        if factor is None:
            self._ordinary.append((norm, loss))
        return factor

    def _stands_out(self, norm: float, loss: float, median: float) -> bool:
        """Healthy runs reach hundreds of times their median as they learn, or converge."""
        peak_norm = max(each for each, _ in self._ordinary)
        peak_loss = max(each for _, each in self._ordinary)
        return (
            peak_norm <= _STEADY * median
            or norm >= _ABOVE_PEAK_NORM * peak_norm
            or (norm > peak_norm and loss > _ABOVE_PEAK_LOSS * peak_loss > 0)
        )


class Trigger:
    """Judges one model's steps, in order. It depends on no clock, so that ranks agree."""

    def __init__(self) -> None:
        self._own, self._total = _Norms(), _Norms()
        self._total_was_finite = True

    def judge(self, reading: Reading, step: Circumstances) -> Trip | None:
        """None for an ordinary step."""
        own, total = reading.own_norm, reading.total_norm
        total_was_finite = self._total_was_finite or not step.micro
        self._total_was_finite = _is_finite(total)
        if own is None:  # no parameter is trained, so the loss is all that there is
            return None if _is_finite(reading.loss) else Trip(IncidentKind.NONFINITE)
        if not (_is_finite(own) and _is_finite(total)):
            if _is_routine_overflow(reading, step):
                return None
            if not _is_finite(own):
                return Trip(IncidentKind.NONFINITE)
            if step.is_distributed and total_was_finite:
                return Trip(IncidentKind.NONFINITE, is_own=False)
            return None  # `.grad` still holds an earlier micro-batch's NaN
        if step.is_chained:
            return None
        own_factor, total_factor = self._own.spike_factor(own, reading.loss), None
        if step.is_distributed and not step.micro and total is not None:
            total_factor = self._total.spike_factor(total, None)
        if own_factor is not None:
            return Trip(IncidentKind.SPIKE, own_factor)
        if total_factor is not None:
            return Trip(IncidentKind.SPIKE, total_factor, is_own=False)
        return None


def _is_finite(number: float | None) -> bool:
    return number is None or math.isfinite(number)


def _is_routine_overflow(reading: Reading, step: Circumstances) -> bool:
    """A scaler raises its scale until gradients overflow. That cannot explain a NaN loss."""
    can_back_off = step.has_scaler and reading.scale is not None and reading.scale > 1
    return can_back_off and _is_finite(reading.loss)
