"""Forward passes whose output is not finite, and which backward may never reach."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .._recording.copy_queue import CopyQueue
from .._recording.payload import StatsSink
from .._recording.schedule import StepNumber
from .boundary import BoundaryCall, is_bad_peak


@dataclass(frozen=True, slots=True)
class BadForward:
    """An outermost call with a NaN or +inf in its output."""

    number: StepNumber
    """Of the step that it would have been."""
    call: BoundaryCall
    states: StatsSink | None
    """The statistics of the sites' forward states. None if they were not taken."""
    graph: "weakref.ref[Any] | None"
    """Alive while backward could still reach the call."""

    def may_be_reached(self) -> bool:
        """Whether its graph is still alive."""
        return self.graph is not None and self.graph() is not None


class ForwardMonitor:
    """Looks at each output: at once on the CPU, and on a device only if backward does not come."""

    def __init__(
        self,
        copy_queue: CopyQueue,
        reduce_states: Callable[[list[Tensor]], StatsSink | None],
        on_bad: Callable[[BadForward], None],
    ) -> None:
        self._copy_queue, self._reduce_states, self._on_bad = copy_queue, reduce_states, on_bad
        self.on_device: dict[weakref.ref[Any], tuple[StepNumber, BoundaryCall]] = {}
        self._dead: list[weakref.ref[Any]] = []

    def note(
        self, number: StepNumber, call: BoundaryCall, outputs: list[Tensor], graph: Any
    ) -> None:
        """Takes a call that has just returned. `graph` dies with the call's graph."""
        if not all(peak.is_cpu for peak in call.peaks):
            self.check_dead()
            self.on_device[weakref.ref(graph, self._dead.append)] = number, call
        elif any(map(is_bad_peak, call.peaks)):
            self._on_bad(BadForward(number, call, self._reduce_states(outputs), weakref.ref(graph)))

    def check_dead(self) -> None:
        """Asks the device about the calls whose graph was dropped."""
        while self._dead:
            self._check(self._dead.pop(0))

    def check_all(self) -> None:
        """Asks the device about every call so far: an update, or the run, is over."""
        for graph in list(self.on_device):
            self._check(graph)
        self._dead.clear()

    def _check(self, graph: "weakref.ref[Any]") -> None:
        number, call = self.on_device.pop(graph, (None, None))
        if number is not None and call is not None and not call.is_reached:
            self._copy_queue.read(call.peaks, partial(self._judge, number, call))

    def _judge(self, number: StepNumber, call: BoundaryCall, peaks: list[Tensor]) -> None:
        if any(map(is_bad_peak, peaks)):
            self._on_bad(BadForward(number, call, None, None))
