"""One site's statistics at one step, with the ranks pooled."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import AttemptSteps, in_chunks, pack_steps

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_COLUMNS = [
    *("attempt", "step", "site", "signal", "sequence", "t"),
    *("l2", "samples", "nonfinite", "entering"),
]
_ROWS_AT_ONCE = 500_000


@dataclass(frozen=True)
class Series:
    """One signal, in order of sequence and timestep. The last four are sums over ranks."""

    sequence: Ints
    t: Ints
    squares: Floats
    samples: Ints
    nonfinite: Ints
    entering: Ints
    """Positive where the loss enters, or may."""

    def __getitem__(self, rows: slice | NDArray[np.bool_] | Ints) -> "Series":
        return Series(*(column[rows] for column in vars(self).values()))

    @staticmethod
    def join(parts: "list[Series]") -> "Series":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Series(*(np.concatenate(column) for column in columns))

    def of_sequence(self, sequence: int) -> "Series":
        start, stop = np.searchsorted(self.sequence, [sequence, sequence + 1])
        return self[start:stop]


def run_starts(*columns: NDArray[Any]) -> Ints:
    """The first row, and each row that differs from the one before it in any column."""
    changes = np.zeros(len(columns[0]), bool)
    changes[:1] = True
    for column in columns:
        changes[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changes)


class SignalIndex:
    """Numbers each (site, signal) in order of first appearance, which is the model's own order."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str], int] = {}

    def encode(self, batch: pa.RecordBatch) -> Ints:
        """The number of each row's (site, signal)."""
        sites, signals = batch["site"], batch["signal"]
        width = len(signals.dictionary)
        pairs = sites.indices.to_numpy().astype(np.int64) * width + signals.indices.to_numpy()
        codes, found = pd.factorize(pairs)
        site_names, signal_names = sites.dictionary.to_pylist(), signals.dictionary.to_pylist()
        names = [(site_names[pair // width], signal_names[pair % width]) for pair in found]
        numbers = [self.numbers.setdefault(name, len(self.numbers)) for name in names]
        return np.array(numbers, np.int64)[codes]


def read_series(
    source: Source, where: Where, attempt_steps: AttemptSteps, rows_per_step: float, task: str = ""
) -> Iterator[tuple[int, str, dict[str, Series]]]:
    """Yields (attempt_step, site, series by signal), reading only as many steps at once as fit."""
    at_once = max(1, int(_ROWS_AT_ONCE / max(rows_per_step, 1)))
    chunks = list(in_chunks(attempt_steps, at_once))
    for done, steps in enumerate(chunks, 1):
        yield from _read(source, where | steps)
        if task:
            source.progress(task, done / len(chunks))


def _read(source: Source, where: Where) -> Iterator[tuple[int, str, dict[str, Series]]]:
    """Yields (attempt_step, site, series by signal) for the chosen rows, pooled over ranks."""
    signal_index = SignalIndex()
    parts: defaultdict[tuple[int, int], list[Series]] = defaultdict(list)
    pending = 0
    for batch in source.scan("stats", where, _COLUMNS):
        for key, rows in _split(batch, signal_index):
            parts[key].append(rows)
        pending += batch.num_rows
        if pending > _ROWS_AT_ONCE:  # one step of many ranks
            pending = 0
            for found in parts.values():
                found[:] = [_pool(found)]
    names = list(signal_index.numbers)
    sites: defaultdict[tuple[int, str], dict[str, Series]] = defaultdict(dict)
    for attempt_step, name in sorted(parts):
        site, signal = names[name]
        sites[attempt_step, site][signal] = _pool(parts.pop((attempt_step, name)))
    for (attempt_step, site), signals in sites.items():
        yield attempt_step, site, signals


def _split(
    batch: pa.RecordBatch, signal_index: SignalIndex
) -> Iterator[tuple[tuple[int, int], Series]]:
    """A batch's rows by step, and by their number in the index."""
    with np.errstate(over="ignore"):  # beyond 1e154 the square is inf, and counts as non-finite
        squares = np.square(batch["l2"].to_numpy(zero_copy_only=False))
    whole = Series(
        sequence=batch["sequence"].to_numpy().astype(np.int64),
        t=batch["t"].to_numpy().astype(np.int64),
        squares=squares,
        samples=batch["samples"].to_numpy(),
        nonfinite=batch["nonfinite"].to_numpy(),
        entering=batch["entering"].fill_null(1).to_numpy(),
    )
    attempt_steps, names = pack_steps(batch), signal_index.encode(batch)
    order = np.lexsort((names, attempt_steps))
    edges = np.flatnonzero(np.diff(attempt_steps[order]) | np.diff(names[order])) + 1
    for rows in np.split(order, edges):
        yield (int(attempt_steps[rows[0]]), int(names[rows[0]])), whole[rows]


def _pool(parts: list[Series]) -> Series:
    """Sums the rows that share a sequence and timestep, and puts them in order."""
    rows = parts[0] if len(parts) == 1 else Series.join(parts)
    keys = rows.sequence << 32 | rows.t
    if (np.diff(keys) > 0).all():
        return rows
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    sequence, t, *sums = vars(rows[order]).values()
    return Series(sequence[starts], t[starts], *(np.add.reduceat(each, starts) for each in sums))
