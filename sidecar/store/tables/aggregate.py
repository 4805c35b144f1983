"""The `aggregate` table: the job's statistics from its ranks', as DDP would have them.

Each rank's gradient is divided by the world size. Per-sample signals are then joined along the
batch, and parameter shares are summed. Ranks are combined in rank order, so the result does not
depend on the order in which records arrived.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.store.columns import Columns, Floats, Ints, read_values
from sidecar.store.tables.table import MEASURES, STEP, TIMESTEP, Table, to_table
from sidecar.terms.signals import is_gradient, is_share

_SCHEMA = pa.schema(
    {
        **STEP,
        **TIMESTEP,
        **MEASURES,
        "entering": pa.int64(),
        "ranks": pa.int32(),
        "world_size": pa.int32(),
        "rank_l2_min": pa.float64(),
        "rank_l2_max": pa.float64(),
        "worst_rank": pa.int32(),
    }
)
_SUMMED = ("samples", "count", "zeros", "nonfinite", "clipped", "entering")
_SCALED = ("l2", "mean", "std", "abs_max")
_ELEMENTS_AT_ONCE = 1 << 17

_Mask = NDArray[np.bool_]


class _Groups:
    """Runs of equal keys, each of which becomes one row."""

    def __init__(self, keys: Ints) -> None:
        self.starts: Ints = np.flatnonzero(np.diff(keys, prepend=-1))
        self.sizes: Ints = np.diff(self.starts, append=len(keys))
        self.single = len(self.starts) == len(keys)

    def reduce(self, how: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """One value for each group."""
        return values if self.single else how.reduceat(values, self.starts)

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each group's value, repeated for each of its rows."""
        return values if self.single else np.repeat(values, self.sizes)


def _rows(columns: Columns) -> pa.Table:
    """The aggregate of whole steps, whose records are in rank order within each step."""
    if not len(columns.t):
        return _SCHEMA.empty_table()
    keys = _series(columns)[columns.block] << 32 | columns.t
    order = slice(None) if (np.diff(keys) > 0).all() else np.argsort(keys, kind="stable")
    groups = _Groups(keys[order])
    block, t = columns.block[order], columns.t[order]
    ranks = {name: columns.measures[name][order] for name in (*_SUMMED, *_SCALED)}
    lead = block[groups.starts]

    with np.errstate(all="ignore"):
        job = dict(ranks) if groups.single else _joined(ranks, groups)
        shares = np.array([is_share(each.signal) for each in columns.blocks])[lead]
        shares &= groups.sizes > 1
        if shares.any():
            for name, values in _summed(ranks, groups).items():
                job[name] = np.where(shares, values, job[name])
            _sum_tensors(job, columns, block, t, groups, shares)
        world_size = columns.of_records("world_size")[lead]
        gradients = np.array([is_gradient(each.signal) for each in columns.blocks])[lead]
        job |= {name: job[name] / np.where(gradients, world_size, 1) for name in _SCALED}

    job["rank_l2_min"] = groups.reduce(np.minimum, ranks["l2"])
    job["rank_l2_max"] = groups.reduce(np.maximum, ranks["l2"])
    lengths = np.array([each.length for each in columns.blocks])
    return to_table(
        _SCHEMA,
        {
            **columns.keys(lead),
            **columns.rounded(job, lead),
            "t": t[groups.starts],
            "length": groups.reduce(np.maximum, lengths[block]),
            "ranks": groups.sizes,
            "world_size": world_size,
            "worst_rank": _worst(columns.of_records("rank")[block], ranks, groups),
        },
    )


def _series(columns: Columns) -> Ints:
    """A number for each block, the same for those that differ only in rank and timesteps."""
    numbers: dict[tuple[object, ...], int] = {}
    found = []
    steps = [(entry.attempt, entry.record.model, entry.record.step) for entry, _ in columns.records]
    for block, record in zip(columns.blocks, columns.record_of_block.tolist(), strict=True):
        key = steps[record], block.site, block.signal, block.sequence
        found.append(numbers.setdefault(key, len(numbers)))
    return np.array(found, np.int64)


def _joined(ranks: dict[str, Floats], groups: _Groups) -> dict[str, Floats]:
    """The statistics of the ranks' elements taken together."""
    job = {name: groups.reduce(np.add, ranks[name]) for name in _SUMMED}
    job["abs_max"] = groups.reduce(np.fmax, ranks["abs_max"])
    # Squares are taken in units of the largest element, where they neither vanish nor overflow.
    unit = np.where(job["abs_max"] > 0, job["abs_max"], 1.0)
    units = groups.spread(unit)
    finite = ranks["count"] - ranks["nonfinite"]
    total = groups.reduce(np.add, finite)
    means, stds, empty = ranks["mean"] / units, ranks["std"] / units, finite <= 0
    means[empty] = stds[empty] = 0.0
    mean = groups.reduce(np.add, finite * means) / total
    squares = finite * (stds**2 + (means - groups.spread(mean)) ** 2)
    joined = {
        "l2": np.sqrt(groups.reduce(np.add, (ranks["l2"] / units) ** 2)),
        "mean": mean,
        "std": np.sqrt(groups.reduce(np.add, squares) / total),
    }
    # A lone rank keeps its figures to the last bit, whatever other rows are computed with it.
    for name, values in joined.items():
        job[name] = np.where(groups.sizes == 1, ranks[name][groups.starts], values * unit)
    return job


def _summed(ranks: dict[str, Floats], groups: _Groups) -> dict[str, Floats]:
    """What the ranks' statistics alone say about the sum of their tensors."""
    count = groups.reduce(np.maximum, ranks["count"])
    alike = count == groups.reduce(np.minimum, ranks["count"])
    nonfinite = groups.reduce(np.add, ranks["nonfinite"])
    most = groups.reduce(np.maximum, ranks["nonfinite"])
    job = {name: np.full(len(count), np.nan) for name in ("l2", "std", "abs_max", "zeros")}
    job["count"] = np.where(alike, count, np.nan)
    job["mean"] = np.where(alike & (nonfinite == 0), groups.reduce(np.add, ranks["mean"]), np.nan)
    # Known when one rank has them all, or has nothing else; otherwise they may overlap.
    job["nonfinite"] = np.where((most == nonfinite) | (most == count), most, np.nan)
    job["clipped"] = np.where(groups.reduce(np.add, ranks["clipped"]) == 0, 0.0, np.nan)
    return job


def _worst(rank: Ints, ranks: dict[str, Floats], groups: _Groups) -> Ints:
    """The first rank with a non-finite element, else the one with the largest norm."""
    badness = np.where(ranks["nonfinite"] > 0, np.inf, ranks["l2"])
    lesser = badness < groups.spread(groups.reduce(np.maximum, badness))
    return groups.reduce(np.minimum, np.where(lesser, np.iinfo(np.int32).max, rank))


def _sum_tensors(
    job: dict[str, Floats], columns: Columns, block: Ints, t: Ints, groups: _Groups, shares: _Mask
) -> None:
    """Fills in `job` exactly for each parameter share whose ranks all sent tensors of one size."""
    starts, sizes = groups.starts, groups.sizes
    elements = np.array(
        [np.prod(each.values.shape[1:]) if each.values else 0 for each in columns.blocks], np.int64
    )[block]
    least, most = groups.reduce(np.minimum, elements), groups.reduce(np.maximum, elements)
    chosen = np.flatnonzero(shares & (least == most) & (least > 0))
    for size in np.unique(sizes[chosen]):
        alike = chosen[sizes[chosen] == size]
        members = block[starts[alike, None] + np.arange(size)]
        # Neighbouring timesteps nearly always come from the same blocks: sum them together.
        changes = np.flatnonzero((members[1:] != members[:-1]).any(axis=1)) + 1
        for run in np.split(np.arange(len(alike)), changes):
            rows = max(1, _ELEMENTS_AT_ONCE // least[alike[run[0]]])
            for start in range(0, len(run), rows):
                some = alike[run[start : start + rows]]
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


AGGREGATE = Table(name="aggregate", schema=_SCHEMA, key=(*STEP, *TIMESTEP), from_sealed_steps=_rows)
