"""A run narrowed to the one step that the user asked to see, or to the steps up to one."""

import operator

import numpy as np

from sidecar.readers._data.select import Integers, Where, select
from sidecar.readers._data.source import Source
from sidecar.store.schemas import SCHEMAS
from sidecar.terms.errors import UsageError
from sidecar.terms.reasons import StepStatus
from sidecar.terms.words import shortlist

# Findings that rest on many steps, such as saturation since the start, need what came before.
_UP_TO_THE_STEP = {"health", "metrics", "events"}


def only_step(source: Source, where: Where, step: int) -> Source:
    """The source narrowed to a step, in the latest attempt that stored it.

    Raises UsageError, which names the nearest steps, if it was not stored.
    """
    step = operator.index(step)
    source.check_names("steps", where)
    rows = source.read("steps", where | select(step=step), ["attempt", "status", "reason"])
    chosen = rows.to_pandas()
    stored = chosen[chosen["status"] == StepStatus.STORED]
    if stored.empty:
        dropped = f" (it was dropped: {shortlist(chosen['reason'], 3)})" if len(chosen) else ""
        raise UsageError(
            f"{source.name} did not record step {step}{dropped}. {_nearest(source, where, step)}"
        )
    narrow = up_to_step(source, step)
    narrow = narrow.narrowed(select(step=step), set(SCHEMAS) - _UP_TO_THE_STEP)
    narrow = narrow.narrowed({"attempt": Integers([int(stored["attempt"].max())], or_null=True)})
    narrow.step = step
    return narrow


def up_to_step(source: Source, step: int) -> Source:
    """The source without what came after a step. Events that have no step stay."""
    narrow = source.narrowed(select(step=range(step + 1)))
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
