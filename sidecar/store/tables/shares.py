"""Exact statistics of parameter shares summed over ranks, which only their tensors can give."""

import numpy as np
from numpy.typing import NDArray

from sidecar.store.columns import Columns, Floats, Ints, read_values

_ELEMENTS_AT_ONCE = 1 << 17


def exact_shares(
    columns: Columns,
    block: Ints,
    t: Ints,
    starts: Ints,
    sizes: Ints,
    wanted: NDArray[np.bool_],
    job: dict[str, Floats],
) -> None:
    """Fills in `job` for each wanted group of rows whose ranks all sent tensors of one size."""
    elements = np.array(
        [np.prod(each.values.shape[1:]) if each.values else 0 for each in columns.blocks], np.int64
    )[block]
    least, most = np.minimum.reduceat(elements, starts), np.maximum.reduceat(elements, starts)
    chosen = np.flatnonzero(wanted & (least == most) & (least > 0))
    for size in np.unique(sizes[chosen]):
        groups = chosen[sizes[chosen] == size]
        members = block[starts[groups, None] + np.arange(size)]
        # Neighbouring timesteps nearly always come from the same blocks: sum them together.
        changes = np.flatnonzero((members[1:] != members[:-1]).any(axis=1)) + 1
        for run in np.split(np.arange(len(groups)), changes):
            rows = max(1, _ELEMENTS_AT_ONCE // least[groups[run[0]]])
            for start in range(0, len(run), rows):
                some = groups[run[start : start + rows]]
                total = _sum(columns, members[run[0]], t[starts[some]])
                for name, values in _measure(total).items():
                    job[name][some] = values


def _sum(columns: Columns, blocks: Ints, t: Ints) -> Floats:
    """The sum of some blocks' tensors at these timesteps, in float64."""
    total: Floats | None = None
    for index in blocks:
        block = columns.blocks[index]
        assert block.values is not None
        payload = columns.records[columns.record_of_block[index]].payload
        rows = read_values(block.values, payload)[t - block.first]
        total = rows.astype(np.float64) if total is None else np.add(total, rows, out=total)
    assert total is not None
    return total


def _measure(rows: Floats) -> dict[str, Floats]:
    """The statistics of each row's elements. It overwrites `rows`."""
    zeros = (rows == 0).sum(axis=1)
    missing = ~np.isfinite(rows)
    nonfinite = missing.sum(axis=1)
    finite = rows.shape[1] - nonfinite
    rows[missing] = 0.0
    peak = np.abs(rows).max(axis=1)
    unit = np.where(peak > 0, peak, 1.0)
    rows /= unit[:, None]
    l2 = np.sqrt(np.square(rows).sum(axis=1))
    mean = rows.sum(axis=1) / finite
    rows -= mean[:, None]
    rows[missing] = 0.0
    return {
        "l2": l2 * unit,
        "mean": mean * unit,
        "std": np.sqrt(np.square(rows).sum(axis=1) / finite) * unit,
        "abs_max": np.where(finite > 0, peak, np.nan),
        "zeros": zeros,
        "nonfinite": nonfinite,
    }
