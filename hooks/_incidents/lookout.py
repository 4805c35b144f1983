"""A watcher's part in every step: it measures the pass, and feeds the flight recorder."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from sidecar.protocol.launch import Choice

from .._base.options import Scale
from .._graph.backward import BackwardPass
from .._graph.forward_hooks import BeforeForward
from .._graph.nodes import leaves_of
from .._graph.targets import Target
from .._intercept.process import TRACER
from .._recording.outlet import Outlet
from .._recording.payload import Reducing
from .._recording.readback import Readback
from .._recording.recorder import Recorder
from .._recording.schedule import StepCounter
from .._sites.steps import parameters_of
from .boundary import Boundary, BoundaryCall, Crossing
from .filing import Filing
from .flight import FlightRecorder
from .forward_states import add_forward_states
from .gauge import Gauge
from .snapshot import Snapshots
from .trigger import Circumstances
from .unreached import BadForward, ForwardMonitor


class Lookout:
    """Sees one model's outermost calls and its backward passes."""

    def __init__(
        self,
        recorder: Recorder[Reducing],
        choice: Choice,
        counter: StepCounter,
        connect: Callable[[], Outlet | None],
    ) -> None:
        self._recorder, self._counter, self._connect = recorder, counter, connect
        self.is_on = choice.incidents != "off"
        """Incidents are looked for. Metrics are taken either way."""
        snapshots = Snapshots(recorder.index) if choice.incidents == "save" else None
        self.readback = Readback()
        filing = Filing(self.readback, snapshots)
        self.flight = FlightRecorder(recorder.problems, self.readback, filing, judges=self.is_on)
        self._monitor = ForwardMonitor(self.readback, self._reduce_states, self._on_bad_forward)
        self._boundary = Boundary(recorder.index, snapshots, self._on_call)
        self._needs_own_norm = False
        self._may_accumulate = False
        """There has been more than one step to an update."""
        self._has_had_loss = False
        """A pass since the last update started from a scalar."""

    def hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        """What must see a target's calls."""
        if not self.is_on or target.module is None:
            return ()
        return (self._boundary.before_call,)

    def begin(self, backward: BackwardPass, scale: Scale) -> Gauge:
        """Called before the engine starts on any pass."""
        self._needs_own_norm |= _is_distributed()
        # FSDP, or an optimizer in a hook, changes gradients while the pass runs. DDP does not.
        gauge = Gauge(scale, can_hold=bool(TRACER.replicas) or not self._needs_own_norm)
        self._may_accumulate |= bool(self._counter.now.micro)
        if self._needs_own_norm or not backward.is_complete or self._adds_to_grads():
            backward.gauges[self._recorder.index.steps] = gauge
        self._boundary.begin(backward)
        return gauge

    def _adds_to_grads(self) -> bool:
        """Whether `.grad` may come to hold more than this pass's gradient."""
        if self._may_accumulate:
            for each in self.parameters():
                if each.is_leaf and each.grad is not None:
                    return True
        return False

    def parameters(self) -> Collection[Tensor]:
        """The model's parameters and bare tensors, each once."""
        index = self._recorder.index
        found = {id(bare.tensor): bare.tensor for bare in index.tensors.values()}
        for target in index.paths:
            for each in parameters_of(target).values():
                if each is not None:
                    found[id(each)] = each
        return found.values()

    def end(self, backward: BackwardPass) -> list[Crossing]:
        """Called after every pass that `begin` was. Gives the boundary."""
        return self._boundary.end(backward)

    def read(self, backward: BackwardPass, gauge: Gauge) -> list[Any]:
        """The numbers of a pass that was a step."""
        parameters: Collection[Tensor] = ()
        if self._recorder.index.steps.trained_in(backward):  # a frozen model's `.grad` is stale
            parameters = self.parameters() or leaves_of(backward.graph.nodes)
        numbers = gauge.read(backward, parameters)
        if parameters and not gauge.has_total:  # an optimizer in a hook has freed `.grad`
            self._needs_own_norm = True
        return [None if isinstance(each, Tensor) and each.is_meta else each for each in numbers]

    def circumstances(self, backward: BackwardPass, scale: Scale) -> Circumstances:
        """How to read the numbers of a step. Call it once for each, in order."""
        micro, outputs = self._counter.now.micro, backward.outputs
        has_loss = len(outputs) == 1 and isinstance(outputs[0], Tensor) and outputs[0].numel() == 1
        is_chained = bool(micro) and self._has_had_loss and not has_loss
        self._has_had_loss = has_loss or is_chained
        is_fixed = isinstance(self._recorder.index.options.loss_scale, float)
        return Circumstances(
            micro, scale is not None and not is_fixed, _is_distributed(), is_chained
        )

    def settle(self, outlet: Outlet, is_last_chance: bool) -> None:
        """Deals with the forward passes that backward has not reached."""
        if is_last_chance:
            self._monitor.check_all()
        else:
            self._monitor.check_dead()
        self.flight.settle_bad_forwards(outlet, is_last_chance)

    def finish(self, outlet: Outlet) -> None:
        """Waits for the device, and stores all that is left."""
        self._monitor.check_all()
        self.flight.finish(outlet)

    def _on_call(self, call: BoundaryCall, outputs: list[Tensor], graph: Any) -> None:
        self._monitor.note(self._counter.now, call, outputs, graph)

    def _reduce_states(self, outputs: list[Tensor]) -> Reducing | None:
        if not self.flight.would_store_forward(self._counter.now.step):
            return None
        sink = Reducing(self._recorder.problems, None, tensors=False, entering=False)
        add_forward_states(sink, self._recorder.sites(), outputs)
        return sink

    def _on_bad_forward(self, bad: BadForward) -> None:
        if (outlet := self._connect()) is not None:
            self.flight.note_bad_forward(outlet, bad)


def _is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)
