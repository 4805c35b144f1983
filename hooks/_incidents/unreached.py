"""Catches a forward pass with a non-finite output, as the script may then skip backward."""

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
    """The number that its step would have had."""
    call: BoundaryCall
    states: StatsSink | None
    """The statistics of the sites' forward states. None if they were not taken."""
    graph: "weakref.ref[Any] | None"
    """A weak reference that is alive while backward could still reach the call."""

    def may_be_reached(self) -> bool:
        """Whether its graph is still alive."""
        return self.graph is not None and self.graph() is not None


class ForwardMonitor:
    """Checks each model output: at once on the CPU, and on a GPU only if backward skips it."""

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
        """Checks the calls whose graph was freed with no backward pass."""
        while self._dead:
            self._check(self._dead.pop(0))

    def check_all(self) -> None:
        """Checks every call that is left, at the end of an update or of the run."""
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
