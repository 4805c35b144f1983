"""A run narrowed to the steps that the user asked to see."""

from collections.abc import Sequence

import numpy as np

from sidecar.readers._data.select import Integers, Where, select
from sidecar.readers._data.source import Source
from sidecar.store.schemas import SCHEMAS
from sidecar.terms.errors import UsageError
from sidecar.terms.reasons import StepStatus
from sidecar.terms.words import shortlist

# Findings that rest on many steps, such as saturation since the start, need what came before.
_UP_TO_THE_STEP = {"health", "metrics", "events"}


def only_steps(source: Source, where: Where, steps: Sequence[int]) -> Source:
    """The source narrowed to a range of steps. One step is that of the latest attempt to store it.

    Raises UsageError, which names the nearest steps, if none of them was stored.
    """
    if not len(steps) or steps[-1] - steps[0] + 1 != len(steps):
        raise UsageError("steps takes one unbroken range of steps, such as slice(100, 200)")
    steps = range(steps[0], steps[-1] + 1)
    source.check_names("steps", where)
    chosen = source.read("steps", where | select(step=steps), ["attempt", "status", "reason"])
    rows = chosen.to_pandas()
    stored = rows[rows["status"] == StepStatus.STORED]
    if stored.empty:
        which = f"step {steps[0]}" if len(steps) == 1 else "any of those steps"
        dropped = f" (it was dropped: {shortlist(rows['reason'], 3)})" if len(rows) else ""
        nearest = _nearest(source, where, steps[0])
        raise UsageError(f"{source.name} did not record {which}{dropped}. {nearest}")
    narrow = up_to_step(source, steps[-1])
    narrow = narrow.narrowed(select(step=steps), set(SCHEMAS) - _UP_TO_THE_STEP)
    attempts = sorted(set(stored["attempt"].tolist()))
    narrow = narrow.narrowed(
        {"attempt": Integers(attempts[-1:] if len(steps) == 1 else attempts, True)}
    )
    narrow.steps = steps
    return narrow


def up_to_step(source: Source, step: int) -> Source:
    """The source without what came after a step. Events that have no step stay."""
    narrow = source.narrowed({"step": Integers(range(step + 1))})
    return narrow.narrowed({"step": Integers(range(step + 1), or_null=True)}, ["events"])


def _nearest(source: Source, where: Where, step: int) -> str:
    """A sentence that names the stored steps on either side of `step`."""
    rows = source.read("steps", where, ["step", "status"]).to_pandas()
    stored = np.unique(rows["step"][rows["status"] == StepStatus.STORED])
    around = [*stored[stored < step][-1:], *stored[stored > step][:1]]
    if not around:
        return "It has no recorded step"
    if len(around) == 1:
        return f"The nearest recorded step is {around[0]}"
    return f"The nearest recorded steps are {around[0]} and {around[1]}"
