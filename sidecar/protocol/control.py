"""Changing what a running job records.

`sidecar control` leaves a `ControlRequest` in the run's journal folder, so it works from any host
that sees the folder. The sidecar makes a `Change` of it, which begins at a step that no rank has
reached, and sends that to the ranks. They never wait for it.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from sidecar.protocol.launch import RecordConfig
from sidecar.protocol.notes import MAX_STRIDE, Count, Name

REQUEST, ANSWER = "request-", "answer-"
"""The prefixes of the request's file and the answer's. The rest of their names is the same."""

_Factor = Annotated[int, msgspec.Meta(ge=1, le=MAX_STRIDE)]


class ControlRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `sidecar control`. None changes nothing."""

    every: _Factor | None = None
    signals: tuple[Name, ...] | None = None
    tensors: bool | None = None
    paused: bool | None = None
    trace_next: _Factor | None = None


class LiveSettings(NamedTuple):
    """The settings that can change while a job runs."""

    every: int
    signals: tuple[str, ...]
    tensors: bool
    paused: bool = False
    thinning: int = 1
    """Because of the size limit, `metrics` keeps one step in so many."""


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """Every difference from the options that the job started with, from some step on."""

    serial: Count = 0
    first_steps: dict[Name, Count] = {}
    """By model, the first step that it applies to. It applies at once to models not listed."""
    asked: ControlRequest = ControlRequest()
    traces: dict[Name, tuple[Count, Count]] = {}
    """By model, the first and last step of the latest `--trace-next`."""
    thinning: _Factor = 1
    slowdown: _Factor = 1
    """What the size limit has multiplied `every` by, since that was last asked for."""

    def applied_to(self, config: RecordConfig) -> LiveSettings:
        """The settings of a rank that was started with `config`."""
        asked = self.asked
        every = (asked.every or config.every) * self.slowdown
        tensors = config.tensors if asked.tensors is None else asked.tensors
        signals = asked.signals or config.signals
        return LiveSettings(every, signals, tensors, bool(asked.paused), self.thinning)


class ControlAnswer(msgspec.Struct, frozen=True):
    """What the sidecar answers to a request."""

    settings: LiveSettings
    max_size: int | None
    first_steps: dict[str, int]
    late_ranks: list[int]
    """Those that did not confirm that they had the change before its first step."""


def index_at(changes: Sequence[Change], model: str, step: int) -> int:
    """Which of some changes, oldest first, holds at a step. The oldest holds from the start."""
    index = len(changes) - 1
    while index and step < changes[index].first_steps.get(model, 0):
        index -= 1
    return index
