"""Decides from a step's loss and gradient norm whether it is an incident."""

import math
from typing import NamedTuple

from sidecar.terms.incidents import IncidentKind
from sidecar.terms.spikes import SpikeDetector

from .grad_norm import StepMetrics


class Anomaly(NamedTuple):
    """What is wrong with a step: a NaN or a spike."""

    kind: IncidentKind
    factor: float | None = None
    """For a spike: its norm divided by the recent median."""
    is_own: bool = True
    """False if this rank's own gradient was fine, and the all-reduce brought in another's."""


class StepContext(NamedTuple):
    """The facts about a step that decide how its metrics are judged."""

    micro: int
    has_scaler: bool
    is_distributed: bool
    is_chained: bool
    """The pass continues an earlier one by hand, as in `hidden.backward(grad)`."""


class AnomalyDetector:
    """Judges one model's steps, in order. It depends on no clock, so that ranks agree."""

    def __init__(self) -> None:
        self._own, self._total = SpikeDetector(), SpikeDetector()
        self._total_was_finite = True

    def judge(self, metrics: StepMetrics, step: StepContext) -> Anomaly | None:
        """Returns what is wrong with a step, or None if it is ordinary."""
        own, total = metrics.own_norm, metrics.total_norm
        total_was_finite = self._total_was_finite or not step.micro
        self._total_was_finite = total is None or math.isfinite(total)
        if own is None:  # no parameter is trained, so the loss is all that there is
            return None if _is_finite(metrics.loss) else Anomaly(IncidentKind.NONFINITE)
        if not (math.isfinite(own) and self._total_was_finite):
            if _is_routine_overflow(metrics, step):
                return None
            if not _is_finite(own):
                return Anomaly(IncidentKind.NONFINITE)
            if step.is_distributed and total_was_finite:
                return Anomaly(IncidentKind.NONFINITE, is_own=False)
            return None  # `.grad` still holds an earlier micro-batch's NaN
        if step.is_chained:
            return None
        own_factor, total_factor = self._own.spike_factor(own, metrics.loss), None
        if step.is_distributed and not step.micro and total is not None:
            total_factor = self._total.spike_factor(total, None)
        if own_factor is not None:
            return Anomaly(IncidentKind.SPIKE, own_factor)
        if total_factor is not None:
            return Anomaly(IncidentKind.SPIKE, total_factor, is_own=False)
        return None


def _is_finite(number: float | None) -> bool:
    return number is None or math.isfinite(number)


def _is_routine_overflow(metrics: StepMetrics, step: StepContext) -> bool:
    """Whether a GradScaler explains it: it raises its scale until gradients overflow."""
    can_back_off = step.has_scaler and metrics.scale is not None and metrics.scale > 1
    return can_back_off and _is_finite(metrics.loss)
