"""Early in a run, one line on how fast it grows, and what to change if the disk is too small."""

from collections import Counter
from collections.abc import Iterable

from sidecar.store.entries import Item, Stored
from sidecar.terms.sizes import size_text

_LEAST_SECONDS, _LEAST_RECORDS = 5.0, 3
_HOUR, _DAY, _WEEK = 3600, 24 * 3600, 7 * 24 * 3600


class RecordRate:
    """Times the records of the first rank and model to send one. Hosts' clocks may differ."""

    def __init__(self) -> None:
        self._whose: tuple[int, int, str] | None = None
        self._first = self._latest = 0.0
        self._records = 0

    def note(self, items: Iterable[Item]) -> None:
        """Takes a batch that has been written."""
        for entry, _ in items:
            if not isinstance(entry, Stored):
                continue
            whose = entry.attempt, entry.rank, entry.record.model
            if self._whose is None:
                self._whose, self._first = whose, entry.record.time
            if whose == self._whose:
                self._latest, self._records = entry.record.time, self._records + 1

    def seconds(self) -> float | None:
        """The seconds of training that the records cover. None while they are too few to tell."""
        between = self._latest - self._first
        if self._records < _LEAST_RECORDS or between < _LEAST_SECONDS:
            return None
        return between * self._records / (self._records - 1)


def forecast(sizes: Counter[str], seconds: float, free: int, max_size: int | None = None) -> str:
    """The line, from the bytes that each table gained in so many seconds."""
    rate = sizes.total() / seconds
    line = f"the run will grow by about {size_text(rate * _HOUR)} an hour"
    if max_size is not None and max_size <= free:
        return f"{line} at first, and stay under {size_text(max_size)}"
    if rate * _WEEK <= free:
        return line
    if 2 * sizes["tensors"] > sizes.total():
        fix = "Leave out --tensors, or raise --every"
    else:
        fix = "Raise --every, or give a --max-size"
    return (
        f"{line}, which fills the {size_text(free)} left on its disk in {_time(free / rate)}. {fix}"
    )


def _time(seconds: float) -> str:
    """A duration in the largest unit of which it has two."""
    for unit, name in ((_DAY, "days"), (_HOUR, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return "under 2 minutes"
