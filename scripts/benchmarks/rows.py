"""The timed rows of the training benchmark, with their targets on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import models
from torch import nn

Shape = tuple[int, int, int, int]  # timesteps, batch, input, hidden
SHAPES: list[Shape] = [(200, 1, 6, 32), (100, 32, 64, 128), (35, 20, 650, 650), (256, 32, 256, 256)]


@dataclass(frozen=True)
class Row:
    """A model that is watched or steered in some way, to be compared with itself left alone."""

    key: str
    """Its name for --rows, where the part before a dash chooses a group."""
    title: str
    options: dict[str, Any] | None
    """For `watch`, or None if it is not watched."""
    targets: tuple[float | None, ...] = ()
    """One for each shape of its table."""
    model: Callable[[int, int], nn.Module] = models.Fused
    checks: float | None = field(default=None, kw_only=True)
    """Of a row at the defaults: the share of steps that have a health check."""

    @property
    def period(self) -> int:
        """Only whole periods are timed. At the defaults, one has two records and one check."""
        return 1 if self.checks is None else 20


EARLY, LATER = 0.042, 0.01  # in the first 1,000 steps, and after them
RECORD = {"every": 1, "health": False}
STANDBY = {"every": 10**9}
GRU = partial(models.Fused, kind=nn.GRU)
STACK = partial(models.Fused, num_layers=2, dropout=0.2)
CELLS, HAND = models.CellLoop, models.HandWritten

BASELINE = Row("baseline", "the baseline: a loop with `retain_grad`", None)
ALL_CORES = Row("every-cores", "nn.LSTM, every step, all cores", RECORD)
CLAMPED = Row("clamp", "nn.LSTM with `clamp` on `c`", None, (3.0, 1.5, 1.4, 1.3))
TENSORS = Row("signals-tensors", "nn.LSTM, tensors, every step", RECORD | {"tensors": True})
DISCOVERY = Row(
    "hand-discovery", "Hand-written LSTM, the step of discovery", RECORD, (2.5,), models.never_seen
)

AT_EVERY_SHAPE = [
    Row("noise", "nn.LSTM unwatched, against itself", None),
    Row("every-lstm", "nn.LSTM, every step", RECORD, (1.7, 1.10, 1.04, 1.04)),
    Row("every-gru", "nn.GRU, every step", RECORD, (1.15, 1.15, 1.10, 1.10), GRU),
    Row("every-cell", "LSTMCell loop, every step", RECORD, (1.3, 1.2, 1.05, 1.05), CELLS),
    Row("every-stack", "nn.LSTM, two layers with dropout, every step", RECORD, (), STACK),
    ALL_CORES,
    BASELINE,
    Row(
        "defaults-early",
        "nn.LSTM at the defaults, first 1,000 steps",
        {},
        (1.5, 1.07, 1.03, 1.03),
        checks=EARLY,
    ),
    Row(
        "defaults-later",
        "nn.LSTM at the defaults, later",
        {},
        (1.25, 1.04, 1.02, 1.02),
        checks=LATER,
    ),
    Row(
        "defaults-cell",
        "LSTMCell loop at the defaults, first 1,000 steps",
        {},
        (1.15, 1.08, 1.03, 1.03),
        CELLS,
        checks=EARLY,
    ),
    Row("standby-lstm", "nn.LSTM, a step that is not recorded", STANDBY, (None, 1.03, 1.03, 1.03)),
    Row(
        "standby-gru", "nn.GRU, a step that is not recorded", STANDBY, (None, 1.03, 1.03, 1.03), GRU
    ),
    CLAMPED,
    Row("signals-reach", "nn.LSTM, `state,reach`, every step", RECORD | {"signals": "state,reach"}),
    Row("signals-all", "nn.LSTM, `all`, every step", RECORD | {"signals": "all"}),
    TENSORS,
]
AT_THE_SECOND_SHAPE = [
    Row("standby-cell", "LSTMCell loop, a step that is not recorded", STANDBY, (1.12,), CELLS),
    Row("hand-standby", "Hand-written LSTM, a step that is not recorded", STANDBY, (1.03,), HAND),
    Row("hand-recorded", "Hand-written LSTM, a recorded step", RECORD, (1.4,), HAND),
    DISCOVERY,
    Row("hand-none", "Six layers and no recurrence, defaults", {}, (), models.Layers, checks=EARLY),
    Row(
        "signals-influence",
        "A parallel scan, `influence`, every step",
        RECORD | {"signals": "influence"},
        model=models.scan,
    ),
]
AT_TEN_TIMES_THE_LENGTH = [
    Row("long-lstm", "nn.LSTM, every step", RECORD),
    Row("long-cell", "LSTMCell loop, every step", RECORD, (), CELLS),
    Row("long-hand", "Hand-written LSTM, every step", RECORD, (3.0,), HAND),
]
AT_THE_FIRST_SHAPE = [
    Row("many-lstms", "200 nn.LSTM side by side, every step", RECORD, (3.0,), models.SideBySide),
]
ROWS = {
    row.key: row
    for rows in (AT_EVERY_SHAPE, AT_THE_FIRST_SHAPE, AT_THE_SECOND_SHAPE, AT_TEN_TIMES_THE_LENGTH)
    for row in rows
}
