"""The boundary of a model: the inputs of its outermost calls, and the gradients of their outputs.

It can be kept for any model, even one whose insides are hidden.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._base.devices import capturing
from .._base.private import Node, hidden_from_modes, in_backward, is_plain, version
from .._base.trees import outputs_in, tensors_in
from .._graph.backward import BackwardPass
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.memory import MOST_KEPT_BYTES
from .._intercept.process import TRACER
from .._recording.readback import host_float
from .._sites.index import SiteIndex
from .snapshot import CallSnapshot, Snapshots


class BoundaryCall:
    """One call of a module that no other module of the model made. It holds no graph."""

    def __init__(
        self,
        path: str,
        serial: int,
        inputs: dict[int, Tensor],
        peaks: list[Tensor],
        snapshot: CallSnapshot | None,
    ) -> None:
        self.path, self.serial, self.snapshot = path, serial, snapshot
        self._inputs = {k: (tensor, version(tensor)) for k, tensor in inputs.items()}
        self.peaks = peaks
        """The largest element of each output, which is NaN if any is."""
        self.is_reached = False

    def inputs(self) -> dict[int, Tensor]:
        """By number, the inputs that have not been overwritten since."""
        numbered = self._inputs.items()
        return {k: tensor for k, (tensor, then) in numbered if version(tensor) == then}

    def handed_over(self) -> "BoundaryCall":
        """A twin that takes over the tensors, as the user's spent graph may keep this one alive."""
        twin = BoundaryCall(self.path, self.serial, {}, self.peaks, self.snapshot)
        twin._inputs, twin.is_reached = self._inputs, self.is_reached
        self._inputs, self.snapshot = {}, None
        return twin


class Crossing(NamedTuple):
    """A boundary call that a pass reached."""

    call: BoundaryCall
    grads: dict[int, Tensor]
    """By the number of the output."""


def is_bad_peak(peak: Tensor) -> bool:
    """True for NaN and +inf, on the host. Masked logits are -inf on purpose."""
    return not host_float(peak) < math.inf


class _OutputHook:
    """On the node of one output. The graph owns it, and it owns the call."""

    def __init__(self, boundary: "Boundary", call: BoundaryCall, number: int, output: int) -> None:
        self._boundary, self._call = weakref.ref(boundary), call
        self._number, self._output = number, output

    def __call__(self, grads: tuple[Tensor | None, ...]) -> None:
        boundary, backward, grad = self._boundary(), TRACER.passes.current(), grads[self._output]
        if boundary is None or backward is None or grad is None:
            return
        self._call.is_reached = True
        crossings = boundary.crossings.get(backward)
        if crossings is None:
            return
        kept = crossings.setdefault(self._call, {})
        if boundary.gradient_bytes < MOST_KEPT_BYTES and is_plain(grad):  # those nearest the loss
            boundary.gradient_bytes += grad.nbytes
            kept[self._number] = hidden_from_modes(grad.detach)


class Boundary:
    """Observes the outermost calls of one model."""

    def __init__(
        self,
        index: SiteIndex,
        snapshots: Snapshots | None,
        on_call: Callable[[BoundaryCall, list[Tensor], object], None],
    ) -> None:
        """`on_call` is given each call, its outputs, and something that dies with its graph."""
        self._index, self._snapshots = index, snapshots
        self._on_call = on_call
        self._calls = self._input_bytes = self.gradient_bytes = 0
        self.crossings: dict[BackwardPass, dict[BoundaryCall, dict[int, Tensor]]] = {}

    def begin(self, backward: BackwardPass) -> None:
        """Starts to keep the output gradients of a pass."""
        self.crossings[backward], self.gradient_bytes = {}, 0

    def end(self, backward: BackwardPass) -> list[Crossing]:
        """The calls that the pass reached, in the order in which they were made."""
        self._input_bytes = 0
        reached = sorted(self.crossings.pop(backward, {}).items(), key=lambda pair: pair[0].serial)
        if backward.retains_graph:
            return [Crossing(call, grads) for call, grads in reached]
        return [Crossing(call.handed_over(), grads) for call, grads in reached]

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """The `BeforeForward` hook of each of the model's modules."""
        paths = self._index.paths
        for running in TRACER.thread.calls:
            if running.target in paths:
                return None
        if (in_backward() and TRACER.thread.recomputation is None) or capturing():
            return None  # a checkpoint's repeat, which no gradient reaches
        if self._snapshots is not None:
            self._snapshots.before_call()
        return self._keep

    def _keep(self, forward: ForwardCall, output: Any) -> None:
        target, args, kwargs = forward.target, forward.args, forward.kwargs
        outputs = [tensor for _, tensor in outputs_in(output)]
        in_graph = {k: each for k, each in enumerate(outputs) if is_plain(each) and each.grad_fn}
        if not in_graph or target not in self._index.paths:
            return
        path, given = self._index.paths[target], (*args, *kwargs.values())
        inputs = [each for arg in given for _, each in tensors_in(arg) if is_plain(each)]
        # In a loop, these are the states of all timesteps, which autograd may not be holding.
        has_room = self._input_bytes < MOST_KEPT_BYTES
        self._input_bytes += sum(each.nbytes for each in inputs if each.requires_grad)
        kept = {k: x.detach() for k, x in enumerate(inputs) if has_room or not x.requires_grad}
        real = (each for each in in_graph.values() if each.is_floating_point() and each.numel())
        peaks = [each.detach().amax() for each in real]
        snapshot = None
        if self._snapshots is not None:
            snapshot = self._snapshots.after_call(path, target.module, args, kwargs, outputs)
        self._calls += 1
        call = BoundaryCall(path, self._calls, kept, peaks, snapshot)
        for number, tensor in in_graph.items():
            node: Node = tensor.grad_fn
            hook = _OutputHook(self, call, number, tensor.output_nr)
            node.register_prehook(hook)
        self._on_call(call, list(in_graph.values()), hook)
