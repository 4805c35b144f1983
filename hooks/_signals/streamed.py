"""The `state` signals of a large loop, reduced in chunks while the backward pass runs."""

from collections import defaultdict
from typing import Any

from .._graph.backward import StreamedGradient
from .._graph.builtin_call import FINAL_H
from .._graph.module_call import ModuleCall
from .._graph.sequences import Sequence
from .._graph.targets import Cell, Custom
from .._replay.scan import plain_maths
from .blocks import Row, SampleRows
from .collector import Collector, Reached, SitePass


class StreamedStates(Collector):
    """Takes the gradients of the calls that have `summaries`. Other collectors skip those calls."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        at.backward.consumers.append(self._take)

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return at.sink.statistics and isinstance(at.site.target, Cell | Custom)

    def reduce(self, calls: Reached) -> None:
        """Does nothing: the pass has handed over its last gradients by now."""

    def _take(self, arrivals: list[StreamedGradient]) -> None:
        site = self.at.site
        rows: dict[tuple[Sequence, str], list[Row]] = defaultdict(list)
        for call, slot, grad in arrivals:
            if call.target is site.target and (signal := self._signal(call, slot)) is not None:
                sequence, t, _ = site.locate(call.position)
                rows[sequence, signal].append(
                    Row(t, grad, None, (call.position.summaries or {}).get(slot))
                )
        plain_maths(self._send, rows)

    def _send(self, rows: dict[tuple[Sequence, str], list[Row]]) -> None:
        at, site = self.at, self.at.site
        for (sequence, signal), some in rows.items():
            times = range(min(row.t for row in some), max(row.t for row in some) + 1)
            entering = at.entering.of_timesteps(sequence, times)
            SampleRows(at.sink, site, signal, sequence).send(some, entering, times.start)

    def _signal(self, call: Any, slot: Any) -> str | None:
        """The name of a gradient, if it is to be recorded."""
        at = self.at
        if isinstance(call, ModuleCall):
            signal = at.site.names.name("output", slot)
            is_known = slot not in call.passed_on
            reason = "every call returns the same tensor, which it was given"
        else:
            signal = call.target.family.states[slot[1] - FINAL_H]
            is_known = signal == "h" or call.c_is_total
            reason = "on this device it needs every timestep's state, which would undo a checkpoint"
        if at.wants(signal) and not is_known:
            at.miss(signal, reason)
        return signal if at.wants(signal) and is_known else None
