"""Keeps a model's boundary: the inputs of its outermost calls, and their outputs' gradients.

That works for any model, even one whose sites cannot be traced. It shows whether a NaN came from
the input, the forward pass, the loss or the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.devices import capturing, uses_cuda
from .._base.private import Node, graph_task_id, is_plain, version
from .._base.private_kernels import maxima_of
from .._base.trees import outputs_in, tensors_in
from .._graph.backward import BackwardPass
from .._graph.events import GraphCalled
from .._graph.forward_hooks import AfterForward, BeforeForward, ForwardCall
from .._graph.memory import MOST_KEPT_BYTES
from .._graph.targets import Target
from .._intercept.data_loader import LOADERS, LoadedBatch
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .snapshot import CallSnapshot, Snapshots


@dataclass(slots=True, eq=False, repr=False)
class BoundaryCall:
    """One outermost call of a module of the model. It holds only detached tensors."""

    path: str
    serial: int
    batches: tuple[LoadedBatch, ...]
    """The batches that DataLoaders had most recently yielded at the time of the call."""
    passes: int
    """The number of backward passes completed before the call returned."""
    given: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    """Each input by its number, with its version counter when the call returned."""
    peaks: list[Tensor] = field(default_factory=list)
    """The largest element of each output, which is NaN if any is."""
    snapshot: CallSnapshot | str | None = None
    """With `incidents="save"`: copies of its tensors, or why it cannot be saved."""
    is_reached: bool = False
    """A backward pass has computed the gradient of one of its outputs."""
    source: Any = None
    """In a traced step: where the non-finite values of its outputs came from."""

    def inputs(self) -> dict[int, Tensor]:
        """The inputs that have not been modified in place since the call, by position."""
        return {k: tensor for k, (tensor, then) in self.given.items() if version(tensor) == then}


ReachedCall: TypeAlias = tuple[BoundaryCall, dict[int, Tensor]]
"""A call that a backward pass reached, and the gradient of each of its outputs, by number."""


def is_bad_peak(peak: Tensor) -> bool:
    """Whether a CPU tensor is NaN or +inf. -inf is allowed, as masked logits have it on purpose."""
    return not peak.tolist() < math.inf  # type: ignore[operator]


class Boundary:
    """Hooks the outermost calls of one model."""

    def __init__(
        self,
        index: SiteIndex,
        snapshots: Snapshots | None,
        check_output: Callable[[BoundaryCall, list[Tensor], object], None],
    ) -> None:
        """`check_output(call, outputs, graph)` gets each call that is not known to be finite.

        `graph` is an object that dies with the call's autograd graph.
        """
        self._index, self._snapshots, self._check_output = index, snapshots, check_output
        self.calls = self._input_bytes = self._gradient_bytes = 0
        self._is_outermost: dict[str, bool] = {}
        """By path: whether a module has ever been called from outside the model's other modules."""

    def hooks(self, target: Target, is_due: bool) -> tuple[BeforeForward, ...]:
        """Returns a module's pre-forward hook. Inner modules get one only on recorded steps."""
        is_needed = is_due or self._is_outermost.get(self._index.paths[target], True)
        return (self._before_call,) if is_needed and target.module is not None else ()

    def end(self, backward: BackwardPass) -> list[ReachedCall]:
        """Returns the calls that a pass reached, in call order, with their outputs' gradients."""
        grads, reached = backward.output_grads.pop(self, {}), []
        self._input_bytes = self._gradient_bytes = 0
        for call in sorted(grads, key=attrgetter("serial")):
            kept = call
            if not backward.retains_graph:  # the user's `loss` keeps `call` alive, so empty it
                when = call.serial, call.batches, call.passes
                kept = BoundaryCall(call.path, *when, call.given, call.peaks, call.snapshot)
                call.given, call.snapshot, call.batches = {}, None, ()
            reached.append((kept, grads[call]))
        return reached

    def _before_call(self, call: ForwardCall) -> AfterForward | None:
        paths, thread = self._index.paths, TRACER.thread
        if (path := paths.get(call.target)) is None:
            return None
        for running in thread.calls:
            if running.target in paths:
                self._is_outermost.setdefault(path, False)
                return None
        is_repeat = graph_task_id() != -1 and thread.recomputation is None  # checkpoint rerun
        if is_repeat or (uses_cuda() and capturing()):
            return None
        self._is_outermost[path] = True
        if self._snapshots is not None:
            self._snapshots.before_call()
        return self._after_call

    def note_graph(self, event: GraphCalled) -> None:
        """Treats a call of a compiled graph as an outermost call of the model inside it."""
        call = ForwardCall()
        call.target, call.args, call.kwargs = None, event.inputs, {}
        self._after_call(call, event.outputs, event.name)

    def _after_call(self, forward: ForwardCall, output: Any, path: str | None = None) -> None:
        """Keeps the call's inputs, hooks its outputs, and checks that those are finite."""
        path = path or self._index.paths.get(forward.target)
        found = [((), output)] if type(output) is Tensor else outputs_in(output)
        outputs: dict[int, Tensor] = {}
        for number, (_, tensor) in enumerate(found):
            if tensor.grad_fn is not None and is_plain(tensor):
                outputs[number] = tensor
        if path is None or not outputs:
            return
        self.calls += 1
        call = BoundaryCall(path, self.calls, LOADERS.recent, TRACER.passes.completed)
        # In a loop the inputs are the states of all timesteps, which autograd may not be holding.
        has_room = self._input_bytes < MOST_KEPT_BYTES
        for number, (_, tensor) in enumerate(tensors_in((*forward.args, *forward.kwargs.values()))):
            if is_plain(tensor) and (has_room or not tensor.requires_grad):
                call.given[number] = tensor.detach(), version(tensor)
                self._input_bytes += tensor.nbytes * tensor.requires_grad
        if self._snapshots is not None and forward.target is not None:
            given = forward.target.module, forward.args, forward.kwargs
            call.snapshot = self._snapshots.after_call(path, *given, [each for _, each in found])
        is_finite, on_device = True, []
        for number, tensor in outputs.items():
            hook = partial(self._note_gradient, call, number, tensor.output_nr)
            node: Node = tensor.grad_fn
            node.register_prehook(hook)
            if tensor.is_floating_point() and tensor.numel():
                if not tensor.is_cpu:
                    on_device.append(tensor.detach())
                    continue
                call.peaks.append(peak := tensor.detach().amax())
                is_finite = is_finite and peak.tolist() < math.inf  # type: ignore[operator]
        if on_device:
            call.peaks += maxima_of(on_device)
        if on_device or not is_finite:
            self._check_output(call, list(outputs.values()), hook)

    def _note_gradient(self, call: BoundaryCall, number: int, output: int, grads: Any) -> None:
        grad = grads[output]
        if grad is None or (backward := TRACER.passes.current()) is None:
            return
        call.is_reached = True
        kept = backward.output_grads.setdefault(self, {}).setdefault(call, {})
        if self._gradient_bytes < MOST_KEPT_BYTES and grad.layout is torch.strided:
            self._gradient_bytes += grad.nbytes  # outputs nearest the loss use the budget first
            kept[number] = grad.detach() if grad.requires_grad else grad
