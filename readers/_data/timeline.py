"""Which steps of a model were stored, from the `steps` table.

Steps may count from 0 again after a restart, so a point in training is a *moment*: the attempt and
the step packed into one integer that sorts in order of time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.terms.reasons import StepStatus

Moments = NDArray[np.int64]

_STEPS_PER_ATTEMPT = 2**44
_COLUMNS = ["attempt", "step", "rank", "world_size", "loss_scale", "overflow", "status", "reason"]


def moments_of(rows: Any) -> Moments:
    """The moment of each row of a DataFrame, or of an Arrow table or batch."""
    attempts: Moments = rows["attempt"].to_numpy().astype(np.int64)
    steps: Moments = rows["step"].to_numpy()
    return attempts * _STEPS_PER_ATTEMPT + steps


def attempt_and_step(moment: int) -> tuple[int, int]:
    """Unpacks a moment."""
    return divmod(int(moment), _STEPS_PER_ATTEMPT)


def at_moment(model: str, moment: int) -> Where:
    """The filter for one step of one model."""
    attempt, step = attempt_and_step(moment)
    return select(model=model, attempt=attempt, step=step)


@dataclass(frozen=True)
class Drop:
    """The chosen steps of a model that were dropped for one reason."""

    model: str
    reason: str
    count: int
    """Steps, counted once on each rank that dropped them."""
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Timeline:
    """The steps of one model."""

    model: str
    where: Where
    """The filter for this model's rows."""
    stored: Moments
    """Steps that at least one rank stored."""
    routine: Moments
    """Steps on which a GradScaler overflowed in the ordinary course of finding its scale."""
    world_sizes: dict[int, int]
    """By attempt."""
    drops: tuple[Drop, ...]

    @property
    def usable(self) -> Moments:
        """The stored steps without the routine overflows, or all of them if none is left."""
        found = np.setdiff1d(self.stored, self.routine)
        return found if len(found) else self.stored


def read_timeline(source: Source, model: str, where: Where) -> Timeline:
    """Reads the chosen steps of one model."""
    where = where | select(model=model)
    stored, overflowed, at_lowest_scale = [], [], []
    world_sizes: dict[int, int] = {}
    counts: Counter[str] = Counter()
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for batch in source.scan("steps", where, _COLUMNS):
        batch = batch.set_column(5, "overflow", batch["overflow"].fill_null(pa.scalar(False)))
        rows = batch.to_pandas()
        moments = moments_of(rows)
        kept = (rows["status"] == StepStatus.STORED).to_numpy()
        overflow = rows["overflow"].to_numpy()
        stored.append(np.unique(moments[kept]))
        overflowed.append(np.unique(moments[overflow]))
        at_lowest_scale.append(np.unique(moments[overflow & (rows["loss_scale"] <= 1).to_numpy()]))
        for attempt, size in rows.groupby("attempt")["world_size"].max().dropna().items():
            world_sizes[attempt] = max(int(size), world_sizes.get(attempt, 1))
        dropped = rows[~kept]
        for reason, group in dropped.groupby(dropped["reason"].fillna("unknown"))["rank"]:
            counts[reason] += len(group)
            ranks[reason].update(group.unique().tolist())
    every = _joined(stored)
    return Timeline(
        model=model,
        where=where,
        stored=every,
        routine=_routine(every, _joined(overflowed), _joined(at_lowest_scale)),
        world_sizes=world_sizes,
        drops=tuple(
            Drop(model, reason, count, tuple(sorted(ranks[reason])))
            for reason, count in counts.most_common()
        ),
    )


def _joined(parts: list[Moments]) -> Moments:
    """The distinct moments of all the parts, in order."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))


def _routine(stored: Moments, overflowed: Moments, at_lowest_scale: Moments) -> Moments:
    """Overflows, less each unbroken series of them that lasts until the scale is 1.

    A scaler cannot tell a real NaN from its own overflow, and halves its scale for ever.
    """
    bad = np.isin(stored, overflowed)
    series = np.cumsum(~bad)
    return stored[bad & ~np.isin(series, series[np.isin(stored, at_lowest_scale)])]
