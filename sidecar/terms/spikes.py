"""The rule for a gradient spike, which the ranks and the diagnosis share.

docs/incidents.md states it in words.
"""

import statistics
import sys
from collections import deque

SPIKE_FACTOR = 10.0
"""A spike's norm is at least this many times the recent median."""
WARM_UP_STEPS = 10
"""A model's first steps only set the median."""
MEDIAN_STEPS = 50
PEAK_STEPS = 200
# Healthy runs went up to 9.7 times their peak norm, and 2.1 times their peak loss.
_ABOVE_PEAK_NORM, _ABOVE_PEAK_LOSS = 15.0, 4.0
_STEADY = 2.0  # the peak over the median, in a run whose norms have no long tail


class SpikeDetector:
    """Takes gradient norms in the order of training, and says which are spikes."""

    def __init__(self, warm_up: int = WARM_UP_STEPS) -> None:
        self._warm_up = warm_up
        self._recent: deque[float] = deque(maxlen=MEDIAN_STEPS)
        self._ordinary: deque[tuple[float, float]] = deque(maxlen=PEAK_STEPS)
        """The norm and the size of the loss, of the steps that were no spikes."""

    def spike_factor(self, norm: float, loss: float | None) -> float | None:
        """Takes the next finite norm. If it is a spike, returns how many times the median it is."""
        if norm == 0:  # a batch with no loss says nothing of what is usual
            return None
        factor, loss = None, abs(loss or 0.0)
        if len(self._recent) >= self._warm_up and norm >= SPIKE_FACTOR * min(self._recent):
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
