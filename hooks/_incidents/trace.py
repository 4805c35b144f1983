"""`--trace`: checks every operation of some steps, to name the one that made a NaN."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor

from sidecar.terms.causes import Operation
from sidecar.terms.terminal import say

from .._base.private_provenance import set_outermost_mode
from .._graph.backward import BackwardPass, Graph
from .._graph.events import TracerEvent
from .._graph.protocols import Listener, PassListener
from .._intercept.process import TRACER
from .operations import Given, OperationTracer, Source

_TRACES: list["StepTrace"] = []
_OPERATIONS = OperationTracer(lambda: any(trace.is_on() for trace in _TRACES))
if hasattr(os, "register_at_fork"):  # a DataLoader's worker is not traced
    os.register_at_fork(after_in_child=_TRACES.clear)
_MOST_STEPS_KEPT = 64


class StepTrace(Listener):
    """Traces some steps of one model. It listens only from `request` until they are over."""

    follows_optimizers = True

    def __init__(self, next_step: Callable[[], int], on_error: Callable[[Exception], Any]) -> None:
        self._next_step, self._on_error = next_step, on_error
        self._steps = range(0)
        self._found: dict[int, Source] = {}
        """Where the non-finite values came from, for the last few steps that were traced."""

    def request(self, first: int, last: int, is_announced: bool = True) -> None:
        """Traces these steps. Each begins when the backward pass before it ends."""
        self._steps = range(first, last + 1)
        if self._next_step() > last:
            return
        if is_announced:
            _announce(first, last)
        if self not in _TRACES:
            _TRACES.append(self)
            TRACER.attach(self)
        self._update()

    def close(self) -> None:
        """Stops tracing."""
        if self in _TRACES:
            _TRACES.remove(self)
        if self in TRACER.listeners:
            TRACER.detach(self)
        _update_mode()

    def is_on(self, ahead: int = 0) -> bool:
        """Whether the step that is running, or one at most so far `ahead`, is traced."""
        return self._steps.start - ahead <= self._next_step() < self._steps.stop

    def _update(self) -> None:
        if self._next_step() >= self._steps.stop:
            self.close()
        _update_mode()

    def source_of(self, outputs: list[Tensor]) -> Source:
        """Where the non-finite values of a model's outputs came from, in a traced step."""
        return _OPERATIONS.source_of(outputs) if self.is_on() else None

    def detail(self, step: int, of_outputs: Source = None) -> dict[str, Any]:
        """The entries that an incident's `detail` has if its step was traced."""
        if of_outputs is None and step not in self._found:
            return {}
        source = of_outputs or self._found[step]
        return {"operation": vars(source) if isinstance(source, Operation) else None}

    def operation(self, step: int) -> Operation | None:
        """The operation that made the non-finite loss or gradient of a traced step."""
        source = self._found.get(step)
        return source if isinstance(source, Operation) else None

    def is_active(self) -> bool:
        return False

    def on_backward(self, backward: BackwardPass) -> PassListener:
        TRACER.remind(self)  # the mode cannot be taken out from inside `backward`
        part = _TracedPass(backward)
        if not self.is_on():
            return part
        step = self._next_step()
        if len(self._found) >= _MOST_STEPS_KEPT:
            del self._found[next(iter(self._found))]
        source = _OPERATIONS.source_of(x for x in backward.outputs if isinstance(x, Tensor))
        self._found[step] = None if source is Given.ON_PURPOSE else source
        if self._found[step] is None:  # the loss is finite, so a NaN can begin only in backward
            part.on_found = partial(self._note, step)
            part.extend(backward.graph)
        return part

    def _note(self, step: int, source: Source) -> None:
        self._found[step] = self._found[step] or source

    def on_event(self, event: TracerEvent) -> None:
        self._update()

    def on_optimizer_step(self, optimizer: Any) -> None:
        self._update()

    def on_error(self, error: Exception) -> None:
        self._on_error(error)


@dataclass(eq=False, repr=False)
class _TracedPass(PassListener):
    backward: BackwardPass
    on_found: Callable[[Source], None] | None = None

    def extend(self, graph: Graph) -> None:
        if self.on_found is not None:
            listen = partial(TRACER.passes.listen, self.backward)
            _OPERATIONS.follow_backward(graph, listen, self.on_found)

    def finish(self) -> None:
        if not self.backward.retains_graph:
            _OPERATIONS.forget_nodes()


def _update_mode() -> None:
    """The mode is put in a step early, as a step's data is prepared before the model is called."""
    set_outermost_mode(_OPERATIONS, any(trace.is_on(ahead=1) for trace in _TRACES))


@cache
def _announce(first: int, last: int) -> None:
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    if os.environ.get("RANK", "0") == "0":
        say(f"tracing every operation of {steps}, which will be slow")


def trace_until_first_pass() -> None:
    """Under `sidecar run`, the first step's data is prepared before any model has been found."""
    StepTrace(lambda: TRACER.passes.completed, lambda error: None).request(0, 0, is_announced=False)
