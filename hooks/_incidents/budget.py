"""Limits how many incidents are stored, as a run may stay NaN, and counts those left out."""

import copy

_BURST = 10
_STEPS_PER_REFILL = 100
_MOST_IN_A_ROW = 3
_NEW_RECORD = 10.0  # a spike this many times the largest so far is always stored
_COUNT_EVERY = 1024


class Budget:
    """A token bucket for one kind of incident. It counts steps, not time, so that ranks agree."""

    def __init__(self) -> None:
        self.stored = 0
        self._allowance = float(_BURST)
        self._last_step: int | None = None
        self._in_a_row = 0
        self._steepest = 0.0
        self._omitted = self._reported = self._first_omitted = self._last_omitted = 0

    def admits(self, step: int, factor: float | None, thinning: int = 1) -> bool:
        """Returns whether to store an incident. If not, call `omit`.

        The bucket refills for ever, but more slowly once much is stored, or the run is thinned.
        """
        gap = _STEPS_PER_REFILL if self._last_step is None else step - self._last_step
        self._last_step, period = step, max(_STEPS_PER_REFILL, self.stored) * thinning
        self._allowance = min(_BURST, self._allowance + gap / period)
        self._in_a_row = self._in_a_row + 1 if gap <= 1 else 1
        is_record = factor is not None and factor >= _NEW_RECORD * self._steepest
        if not (is_record or (self._allowance >= 1 and self._in_a_row <= _MOST_IN_A_ROW)):
            return False
        self._allowance = max(0.0, self._allowance - 1)
        self._steepest = max(self._steepest, factor or 0.0)
        self.stored += 1
        return True

    def may_admit(self, step: int) -> bool:
        """Whether `admits` would store a non-finite step. It changes nothing."""
        return copy.deepcopy(self).admits(step, None)

    def omit(self, step: int) -> None:
        """Counts an incident that is not stored."""
        if not self._omitted:
            self._first_omitted = step
        self._omitted += 1
        self._last_omitted = step

    def count_to_report(self, is_final: bool) -> dict[str, int] | None:
        """The count of omitted incidents, if it has doubled since the last report or is final."""
        new = self._omitted - self._reported
        if not new or (not is_final and new < min(self._reported, _COUNT_EVERY)):
            return None
        self._reported = self._omitted
        steps = {"first_step": self._first_omitted, "last_step": self._last_omitted}
        return {"count": self._omitted, **steps}
