"""The `state` signals of a large loop, reduced in chunks while the backward pass runs."""

from functools import partial
from typing import Any

from .._graph.backward import StreamedGradient
from .._graph.builtin_call import FINAL_H
from .._graph.module_call import ModuleCall
from .._graph.targets import Cell, Custom
from .._replay.scan import plain_maths
from .blocks import Row, RowsBySignal, SampleRows
from .collector import Collector, Reached, SitePass
from .outputs import output_signal


class StreamedStates(Collector):
    """Takes the gradients of the calls that have `summaries`. Other collectors skip those calls."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        at.backward.consumers.append(partial(plain_maths, self._take))

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return at.sink.statistics and isinstance(at.site.target, Cell | Custom)

    def reduce(self, calls: Reached) -> None:
        """Does nothing: the pass has handed over its last gradients by now."""

    def _take(self, arrivals: list[StreamedGradient]) -> None:
        at, site = self.at, self.at.site
        found = RowsBySignal(SampleRows, at.sink, site)
        for call, slot, grad in arrivals:
            if call.target is site.target and (signal := self._signal(call, slot)) is not None:
                sequence, t, _ = site.locate(call.position)
                summary = (call.position.summaries or {}).get(slot)
                found[sequence, signal].rows.append(Row(t, grad, None, summary))
        for each in found.values():
            times = range(min(row.t for row in each.rows), max(row.t for row in each.rows) + 1)
            each.flush(at.entering.of_timesteps(each.sequence, times), times.start)

    def _signal(self, call: Any, slot: Any) -> str | None:
        """The signal of a gradient. None if it is not wanted, or cannot be captured."""
        if isinstance(call, ModuleCall):
            return output_signal(self.at, slot, is_passed_on=slot in call.passed_on)
        signal: str = call.target.family.states[slot[1] - FINAL_H]
        if not self.at.wants(signal):
            return None
        if signal != "h" and not call.c_is_total:
            reason = "on this device it needs every timestep's state, which would undo a checkpoint"
            self.at.miss(signal, reason)
            return None
        return signal
