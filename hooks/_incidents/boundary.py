"""The boundary of a model: the inputs of its outermost calls, and the gradients of their outputs.

It can be kept for any model, even one whose insides are hidden.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._base.devices import capturing
from .._base.private import Node, in_backward, is_plain, version
from .._base.trees import outputs_in, tensors_in
from .._graph.backward import BackwardPass
from .._graph.protocols import Listener, guarded
from .._graph.targets import Target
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
        inputs: list[Tensor],
        peaks: list[Tensor],
        snapshot: CallSnapshot | None,
    ) -> None:
        self.path, self.serial, self.snapshot = path, serial, snapshot
        self._inputs = [(tensor, version(tensor)) for tensor in inputs]
        self.peaks = peaks
        """The largest element of each output, which is NaN if any is."""
        self.is_reached = False

    def inputs(self) -> dict[int, Tensor]:
        """By number, the inputs that have not been overwritten since."""
        numbered = enumerate(self._inputs)
        return {k: tensor for k, (tensor, then) in numbered if version(tensor) == then}

    def handed_over(self) -> "BoundaryCall":
        """A twin that takes over the tensors, as the user's spent graph may keep this one alive."""
        twin = BoundaryCall(self.path, self.serial, [], self.peaks, self.snapshot)
        twin._inputs, twin.is_reached = self._inputs, self.is_reached
        self._inputs, self.snapshot = [], None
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
        if crossings is not None:
            crossings.setdefault(self._call, {})[self._number] = grad.detach()


class Boundary:
    """Observes the outermost calls of one model."""

    def __init__(
        self,
        listener: Listener,
        index: SiteIndex,
        snapshots: Snapshots | None,
        on_call: Callable[[BoundaryCall, list[Tensor], object], None],
    ) -> None:
        """`on_call` is given each call, its outputs, and something that dies with its graph."""
        self._listener, self._index, self._snapshots = listener, index, snapshots
        self._on_call = on_call
        self._calls = 0
        self.crossings: dict[BackwardPass, dict[BoundaryCall, dict[int, Tensor]]] = {}

    def observer(self, target: Target) -> "_Observer":
        """The `CallObserver` for one of the model's modules."""
        return _Observer(self, target)

    def begin(self, backward: BackwardPass) -> None:
        """Starts to keep the output gradients of a pass."""
        self.crossings[backward] = {}

    def end(self, backward: BackwardPass) -> list[Crossing]:
        """The calls that the pass reached, in the order in which they were made."""
        reached = sorted(self.crossings.pop(backward, {}).items(), key=lambda pair: pair[0].serial)
        if backward.retains_graph:
            return [Crossing(call, grads) for call, grads in reached]
        return [Crossing(call.handed_over(), grads) for call, grads in reached]

    def before_call(self) -> bool:
        """Whether the call that is about to be made is an outermost one."""
        paths = self._index.paths
        for running in TRACER.thread.calls:
            if running.target in paths:
                return False
        if (in_backward() and TRACER.thread.recomputation is None) or capturing():
            return False  # a checkpoint's repeat, which no gradient reaches
        if self._snapshots is not None:
            guarded(self._listener, self._snapshots.before_call)
        return True

    def after_call(self, target: Target, args: Any, kwargs: Any, output: Any) -> None:
        """Keeps an outermost call."""
        guarded(self._listener, self._keep, target, args, kwargs, output)

    def _keep(self, target: Target, args: Any, kwargs: Any, output: Any) -> None:
        outputs = [tensor for _, tensor in outputs_in(output)]
        in_graph = {k: each for k, each in enumerate(outputs) if is_plain(each) and each.grad_fn}
        if not in_graph or target not in self._index.paths:
            return
        path, given = self._index.paths[target], (*args, *kwargs.values())
        inputs = [each.detach() for arg in given for _, each in tensors_in(arg) if is_plain(each)]
        real = (each for each in in_graph.values() if each.is_floating_point() and each.numel())
        peaks = [each.detach().amax() for each in real]
        snapshot = None
        if self._snapshots is not None:
            snapshot = self._snapshots.after_call(path, args, kwargs, outputs)
        self._calls += 1
        call = BoundaryCall(path, self._calls, inputs, peaks, snapshot)
        for number, tensor in in_graph.items():
            node: Node = tensor.grad_fn
            hook = _OutputHook(self, call, number, tensor.output_nr)
            node.register_prehook(hook)
        self._on_call(call, list(in_graph.values()), hook)


class _Observer:
    def __init__(self, boundary: Boundary, target: Target) -> None:
        self._boundary, self._target = boundary, target
        self.is_observing = boundary.before_call

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        self._boundary.after_call(self._target, args, kwargs, output)
