"""Which rows a caller wants, in the two forms that reading needs.

`may_hold` answers from a row group's least and greatest value, so that the group is never read;
`mask` answers row by row.
"""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidecar.terms import signals
from sidecar.terms.errors import UsageError

Numbers = int | Iterable[int] | slice
Names = str | Iterable[str]

LARGEST = 2**62


@dataclass(frozen=True)
class Integers:
    """Chosen values of an integer column, in ascending order."""

    values: Sequence[int]
    or_null: bool = False
    """Whether rows with no value are chosen too."""

    def may_hold(self, low: int, high: int) -> bool:
        at = bisect_left(self.values, low)
        return self.or_null or (at < len(self.values) and self.values[at] <= high)

    def between(self, low: int, high: int) -> "Integers":
        """The same choice for a column whose values are from `low` to `high`."""
        start, stop = bisect_left(self.values, low), bisect_right(self.values, high)
        return replace(self, values=self.values[start:stop])

    def mask(self, column: pa.Array) -> NDArray[np.bool_]:
        found = integers(column, null=-1)
        chosen = self.values
        if isinstance(chosen, range):
            inside = (found >= chosen.start) & (found < chosen.stop)
            if chosen.step > 1:
                inside &= (found - chosen.start) % chosen.step == 0
        else:
            inside = np.isin(found, chosen)
        return np.asarray(inside | (found == -1) if self.or_null else inside)


@dataclass(frozen=True)
class Patterns:
    """Chosen values of the `model`, `site`, `signal` or `measure` column."""

    column: str
    patterns: tuple[str, ...]
    exact: bool = False
    paths_of: Callable[[str], set[str]] | None = field(default=None, compare=False, repr=False)
    """Gives a site's name without its layer. `Source` sets it."""

    def matches(self, pattern: str, name: str) -> bool:
        """Whether one pattern chooses a name. A fused module's path chooses all its layers."""
        if pattern == name or self.exact:
            return pattern == name
        if self.column == "signal":
            # In a filter, `all` also has the groups that must be recorded by name.
            return pattern == signals.ALL or signals.matches(pattern, name)
        if self.paths_of is not None and pattern in self.paths_of(name):
            return True
        return fnmatchcase(name, pattern)

    def may_hold(self, low: str, high: str) -> bool:
        if self.exact:
            return any(low <= name <= high for name in self.patterns)
        return low != high or self._chooses(low)

    def mask(self, column: pa.Array) -> NDArray[np.bool_]:
        coded = column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column)
        chosen = np.array([self._chooses(name) for name in coded.dictionary.to_pylist()], bool)
        return np.asarray(chosen[coded.indices.to_numpy()])

    def _chooses(self, name: str) -> bool:
        return any(self.matches(pattern, name) for pattern in self.patterns)


Where = dict[str, Integers | Patterns]
"""A filter: the chosen values of each column that it narrows."""


def integers(column: pa.Array, null: int = 0) -> NDArray[np.int64]:
    """An integer column as an array, with `null` in place of nulls."""
    filled = column.fill_null(null) if column.null_count else column
    return np.asarray(filled.to_numpy(), np.int64)


def filter_rows(batch: pa.RecordBatch, where: Where) -> pa.RecordBatch:
    """The rows of a batch that a filter chooses."""
    if not where:
        return batch
    keep = np.ones(batch.num_rows, bool)
    for column, chosen in where.items():
        keep &= chosen.mask(batch[column])
    return batch if keep.all() else batch.filter(keep)


def select(
    *,
    model: Names | None = None,
    site: Names | None = None,
    signal: Names | None = None,
    measure: Names | None = None,
    attempt: Numbers | None = None,
    step: Numbers | None = None,
    rank: Numbers | None = None,
    sequence: Numbers | None = None,
    exact: bool = False,
) -> Where:
    """A filter by column. None chooses everything; `exact` takes names as they are."""
    where: Where = {}
    counted = {"attempt": attempt, "step": step, "rank": rank, "sequence": sequence}
    for column, numbers in counted.items():
        if numbers is not None:
            where[column] = Integers(_integers(column, numbers))
    named = {"model": model, "site": site, "signal": signal, "measure": measure}
    for column, names in named.items():
        if names is not None:
            patterns = _strings(column, names, exact)
            where[column] = Patterns(column, patterns, exact or column == "model")
    return where


def unmatched(where: Where, found: pa.Table) -> Where:
    """The parts of a filter that chose none of the rows found, and so may be mistakes."""
    if not found.num_rows:
        return where
    left: Where = {}
    for column, chosen in where.items():
        if isinstance(chosen, Patterns) and len(chosen.patterns) > 1:
            names = pc.unique(found[column]).to_pylist()
            unused = [p for p in chosen.patterns if not any(chosen.matches(p, n) for n in names)]
            left[column] = replace(chosen, patterns=tuple(unused))
    return left


def _strings(column: str, names: Any, exact: bool) -> tuple[str, ...]:
    """The user's names as a tuple. One string may hold several, separated by commas."""
    if isinstance(names, str):
        if exact or column == "model":
            return (names,)
        return tuple(part.strip() for part in names.split(","))
    found = tuple(names) if isinstance(names, Iterable) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{column} takes a name or a list of names, not {names!r}")
    return found


def _integers(column: str, numbers: Any) -> Sequence[int]:
    """The user's numbers in ascending order. A slice becomes a range."""
    found: Sequence[int]
    try:
        if isinstance(numbers, slice):
            stop = LARGEST if numbers.stop is None else numbers.stop
            numbers = range(numbers.start or 0, stop, numbers.step or 1)
            if stop < 0:
                numbers = [stop]  # refused below
        if isinstance(numbers, range):
            found = numbers if numbers.step > 0 else numbers[::-1]
        elif isinstance(numbers, int | np.integer):
            found = [operator.index(numbers)]
        else:
            found = sorted({operator.index(number) for number in numbers})
    except TypeError:
        raise TypeError(
            f"{column} takes an integer, a list of them, a range or a slice, not {numbers!r}"
        ) from None
    if found and found[0] < 0:
        raise UsageError(f"there is no {column} {found[0]}: they count up from 0, not from the end")
    if found and found[-1] > LARGEST:
        raise UsageError(f"there is no {column} {found[-1]}: they count up from 0 to {LARGEST}")
    return found
