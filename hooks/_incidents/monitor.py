"""Measures the loss and gradient norm of each backward pass, and looks for NaNs and spikes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sidecar.protocol.launch import RecordConfig

from .._base.options import Scale
from .._base.private import local_part
from .._base.private_distributed import is_distributed
from .._graph.backward import BackwardPass
from .._graph.nodes import leaves_of
from .._intercept.process import TRACER
from .._recording.copy_queue import CopyQueue
from .._recording.payload import StatsSink
from .._recording.recorder import Recorder
from .._recording.schedule import StepCounter
from .._recording.sender import ModelSender
from .bad_forward import ForwardMonitor
from .boundary import Boundary
from .dataset_rows import RowFinder
from .detector import AnomalyDetector, StepContext
from .flight import FlightRecorder, SendQueue
from .grad_norm import GradNormMeter, StepMetrics, host_norm
from .snapshot import Snapshots
from .trace import StepTrace
from .writer import IncidentWriter


class StepMonitor:
    """Takes the metrics of one model's steps, and owns the parts that look for incidents."""

    def __init__(
        self,
        recorder: Recorder[StatsSink],
        config: RecordConfig,
        counter: StepCounter,
        connect: Callable[[], ModelSender | None],
    ) -> None:
        self._recorder, self._counter = recorder, counter
        self.is_on = config.incidents != "off"
        """Whether incidents are looked for. Metrics are taken either way."""
        self._snapshots = Snapshots(recorder.index) if config.incidents == "save" else None
        self.trace = StepTrace(lambda: counter.now.step, recorder.problems.fail)
        self.copy_queue, rows = CopyQueue(), RowFinder(recorder)
        self.flight = FlightRecorder(
            self.copy_queue,
            SendQueue(self.copy_queue, rows),
            IncidentWriter(self.copy_queue, self._snapshots, rows, self.trace),
            AnomalyDetector() if self.is_on else None,
            recorder.index.parameters,
        )
        self.outputs = ForwardMonitor(recorder, counter, connect, self.flight)
        self.settle = self.outputs.settle
        self.boundary = Boundary(recorder.index, self._snapshots, self.outputs.check)
        self._context = StepContext(0, False, False, False)
        self._needs_own_norm = self._is_distributed = self._has_looked = False
        self._may_accumulate = False
        """There has been more than one step to an update."""
        self._has_had_loss = False
        """A pass since the last update started from a scalar."""

    def begin(self, backward: BackwardPass, scale: Scale, is_due: bool) -> GradNormMeter | None:
        """Called before each pass. Returns a meter if `.grad` will not show this pass's gradient.

        That is so under gradient accumulation, DDP, `autograd.grad`, and optimizers in hooks.
        """
        self._may_accumulate |= bool(self._counter.now.micro)
        if is_due or not self._has_looked:
            self._is_distributed, self._has_looked = is_distributed(), True
            self._needs_own_norm |= self._is_distributed
        is_grad_enough = backward.is_complete and not self._needs_own_norm
        if is_grad_enough and not (self._may_accumulate and self._has_gradients()):
            return None
        # FSDP, or an optimizer in a hook, changes gradients while the pass runs. DDP does not.
        meter = GradNormMeter(scale, can_hold=bool(TRACER.ddp_passes) or not self._needs_own_norm)
        backward.meters[self._recorder.index.steps] = meter
        return meter

    def _has_gradients(self) -> bool:
        """Whether `.grad` will come to hold more than this pass's gradient."""
        for each in self._recorder.index.parameters():
            if each.is_leaf and each.grad is not None:
                return True
        return False

    def read(
        self, backward: BackwardPass, scale: Scale, meter: GradNormMeter | None
    ) -> StepMetrics | list[Any]:
        """The metrics of a step. If some are on a device, it is what `StepMetrics.of` takes."""
        index, outputs, loss = self._recorder.index, backward.outputs, None
        root: Any = outputs[0] if len(outputs) == 1 else None
        is_scalar = isinstance(root, Tensor) and root.numel() == 1
        if is_scalar and root.is_floating_point() and not root.is_meta:
            loss = root.detach() if type(root) is Tensor else local_part(root.detach())
        grads = []
        # `autograd.grad` leaves `.grad` as it was, and that of a frozen model is stale.
        if backward.is_complete and index.steps in backward.trained:
            for each in index.parameters() or leaves_of(backward.graph.nodes):
                if each.is_leaf and each.grad is not None:
                    grads.append(each.grad)
            self._needs_own_norm |= not grads  # an optimizer in a hook has freed `.grad`
        is_on_host = meter is None and scale is None and loss is not None and loss.is_cpu
        if is_on_host and (norm := host_norm(grads)) is not None:
            return StepMetrics(loss.item(), norm, norm, None)  # type: ignore[union-attr]
        numbers = (meter or GradNormMeter(scale, can_hold=False)).read(loss, grads)
        return [None if isinstance(each, Tensor) and each.is_meta else each for each in numbers]

    def context(self, backward: BackwardPass, scale: Scale) -> StepContext:
        """The `StepContext` of a step. Call it once for each, in order."""
        micro, outputs = self._counter.now.micro, backward.outputs
        has_loss = len(outputs) == 1 and isinstance(outputs[0], Tensor) and outputs[0].numel() == 1
        is_chained = bool(micro) and self._has_had_loss and not has_loss
        self._has_had_loss = has_loss or is_chained
        is_fixed = isinstance(self._recorder.index.options.loss_scale, float)
        now = micro, scale is not None and not is_fixed, self._is_distributed, is_chained
        if now != self._context:
            self._context = StepContext(*now)
        return self._context

    def finish(self, sender: ModelSender) -> None:
        """Waits for the device, and stores all that is left."""
        self.outputs.read_outputs(only_freed=False)
        self.copy_queue.finish()
        if self.flight.suspects:
            self.flight.check_weights()
            self.copy_queue.finish()
        self.settle(sender, is_last_chance=True)
        self.copy_queue.finish()
        self.flight.writer.report_omitted(sender, is_final=True)

    def close(self) -> None:
        """Stops looking at the script's operations."""
        self.trace.close()
        if self._snapshots is not None:
            self._snapshots.targets.copy_into(None)
