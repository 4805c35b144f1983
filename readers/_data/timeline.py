"""Which steps of a model were stored, and a run narrowed to the steps that the user chose.

Steps may count from 0 again after a restart. So a point in training is an `attempt_step`: the
attempt and the step packed into one integer, which sorts in order of time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidecar.readers._data.select import Integers, Where, integers, select
from sidecar.readers._data.source import Source
from sidecar.store.schemas import SCHEMAS
from sidecar.terms.errors import UsageError
from sidecar.terms.reasons import StepStatus
from sidecar.terms.words import shortlist

AttemptSteps = NDArray[np.int64]

_STEPS_PER_ATTEMPT = 2**44
_COLUMNS = ["attempt", "step", "rank", "world_size", "loss_scale", "overflow", "status", "reason"]

# Findings that rest on many steps, such as saturation since the start, need what came before.
_UP_TO_THE_STEP = {"health", "metrics", "events"}


def pack_steps(rows: Any) -> AttemptSteps:
    """The `attempt_step` of each row of a DataFrame, or of an Arrow table or batch."""
    attempts: AttemptSteps = rows["attempt"].to_numpy().astype(np.int64)
    steps: AttemptSteps = rows["step"].to_numpy()
    return attempts * _STEPS_PER_ATTEMPT + steps


def pack_step(attempt: int, step: int) -> int:
    """The `attempt_step` of one step."""
    return attempt * _STEPS_PER_ATTEMPT + step


def unpack_step(attempt_step: int) -> tuple[int, int]:
    """The attempt and the step."""
    return divmod(int(attempt_step), _STEPS_PER_ATTEMPT)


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

    source: Source
    model: str
    where: Where
    """The filter for this model's rows."""
    stored: AttemptSteps
    """Steps that at least one rank stored."""
    routine: AttemptSteps
    """Steps on which a GradScaler overflowed in the ordinary course of finding its scale."""
    world_sizes: dict[int, int]
    """By attempt."""
    drops: tuple[Drop, ...]

    @cached_property
    def usable(self) -> AttemptSteps:
        """The stored steps without the routine overflows, or all of them if none is left."""
        found = np.setdiff1d(self.stored, self.routine)
        return found if len(found) else self.stored

    def at(self, attempt_step: int) -> Where:
        """The filter for one of the model's steps."""
        attempt, step = unpack_step(attempt_step)
        return select(model=self.model, attempt=attempt, step=step)


def updates_at(source: Source, model: str, attempt_steps: Sequence[int]) -> list[int]:
    """The optimizer's count of updates at each of some stored steps."""
    found: dict[int, int] = {}
    for steps in in_chunks(attempt_steps, len(attempt_steps)):
        rows = source.read("steps", steps | select(model=model), ["attempt", "step", "update"])
        found.update(zip(pack_steps(rows).tolist(), integers(rows["update"]).tolist(), strict=True))
    return [found.get(each, 0) for each in attempt_steps]


def in_chunks(attempt_steps: Iterable[int], size: int) -> Iterator[Where]:
    """Filters that choose these steps in order of time, at most `size` of them each."""
    by_attempt = groupby(map(unpack_step, sorted(attempt_steps)), key=lambda pair: pair[0])
    for attempt, pairs in by_attempt:
        steps = [step for _, step in pairs]
        for start in range(0, len(steps), size):
            yield select(attempt=attempt, step=steps[start : start + size])


def spread(attempt_steps: AttemptSteps, count: int) -> AttemptSteps:
    """Up to `count` of them, evenly spaced. As a run grows, most of the choice stays the same."""
    if len(attempt_steps) <= count:
        return attempt_steps
    stride = 1 << ((len(attempt_steps) - 1) // max(count - 1, 1)).bit_length()
    return np.union1d(attempt_steps[::stride], attempt_steps[-1:])


def read_timeline(source: Source, model: str, where: Where) -> Timeline:
    """Reads the chosen steps of one model."""
    where = where | select(model=model)
    stored, overflowed, at_lowest_scale = [], [], []
    world_sizes: dict[int, int] = {}
    counts: Counter[str] = Counter()
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for batch in source.scan("steps", where, _COLUMNS):
        steps, attempts = pack_steps(batch), integers(batch["attempt"])
        kept = pc.equal(batch["status"], StepStatus.STORED.value).to_numpy(zero_copy_only=False)
        overflow = batch["overflow"].fill_null(False).to_numpy(zero_copy_only=False)
        is_lowest = batch["loss_scale"].to_numpy(zero_copy_only=False) <= 1
        stored.append(np.unique(steps[kept]))
        overflowed.append(np.unique(steps[overflow]))
        at_lowest_scale.append(np.unique(steps[overflow & is_lowest]))
        for attempt in np.unique(attempts).tolist():
            size = int(integers(batch["world_size"])[attempts == attempt].max())
            world_sizes[attempt] = max(size, world_sizes.get(attempt, 1))
        dropped = batch.filter(~kept)
        reasons = dropped["reason"].fill_null("unknown").to_pylist()
        counts.update(reasons)
        for reason, rank in set(zip(reasons, dropped["rank"].to_pylist(), strict=True)):
            ranks[reason].add(rank)
    every = _joined(stored)
    return Timeline(
        source=source,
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


def _joined(parts: list[AttemptSteps]) -> AttemptSteps:
    """The distinct steps of all the parts, in order."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))


def _routine(
    stored: AttemptSteps, overflowed: AttemptSteps, at_lowest_scale: AttemptSteps
) -> AttemptSteps:
    """Overflows, less each unbroken series of them that lasts until the scale is 1.

    A scaler cannot tell a real NaN from its own overflow, and halves its scale for ever.
    """
    bad = np.isin(stored, overflowed)
    series = np.cumsum(~bad)
    return stored[bad & ~np.isin(series, series[np.isin(stored, at_lowest_scale)])]


def is_unbroken(steps: Sequence[int]) -> bool:
    """Whether sorted steps are one range, with no gap."""
    return len(steps) > 0 and steps[-1] - steps[0] + 1 == len(steps)


def only_steps(source: Source, where: Where, steps: Sequence[int]) -> Source:
    """The source narrowed to a range of steps. One step is that of the latest attempt to store it.

    Raises UsageError, which names the nearest steps, if none of them was stored.
    """
    if not is_unbroken(steps):
        raise UsageError("steps takes one unbroken range of steps, such as slice(100, 200)")
    steps = range(steps[0], steps[-1] + 1)
    source.check_names("steps", where)
    chosen = source.read("steps", where | select(step=steps), ["attempt", "status", "reason"])
    rows = chosen.to_pandas()
    stored = rows[rows["status"] == StepStatus.STORED]
    if stored.empty:
        which = f"step {steps[0]}" if len(steps) == 1 else "any of those steps"
        dropped = f" (it was dropped: {shortlist(rows['reason'], 3)})" if len(rows) else ""
        nearest = _nearest(stored_steps(source, where), steps[0])
        raise UsageError(f"{source.name} did not record {which}{dropped}. {nearest}")
    narrow = up_to_step(source, steps[-1])
    narrow = narrow.narrowed(select(step=steps), set(SCHEMAS) - _UP_TO_THE_STEP)
    attempts = sorted(set(stored["attempt"].tolist()))
    shown = attempts[-1:] if len(steps) == 1 else attempts
    narrow = narrow.narrowed({"attempt": Integers(shown, or_null=True)})
    narrow.steps = steps
    return narrow


def up_to_step(source: Source, step: int) -> Source:
    """The source without what came after a step. Events that have no step stay."""
    narrow = source.narrowed({"step": Integers(range(step + 1))})
    return narrow.narrowed({"step": Integers(range(step + 1), or_null=True)}, ["events"])


def stored_steps(source: Source, where: Where) -> NDArray[np.int64]:
    """The numbers of the steps that any rank stored, in order."""
    rows = source.read("steps", where, ["step", "status"]).to_pandas()
    return np.unique(rows["step"][rows["status"] == StepStatus.STORED])


def _nearest(stored: NDArray[np.int64], step: int) -> str:
    """A sentence that names the stored steps on either side of `step`."""
    around = [*stored[stored < step][-1:], *stored[stored > step][:1]]
    if not around:
        return "It has no recorded step"
    if len(around) == 1:
        return f"The nearest recorded step is {around[0]}"
    return f"The nearest recorded steps are {around[0]} and {around[1]}"
