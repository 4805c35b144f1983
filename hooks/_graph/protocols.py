"""The interfaces through which the tracer talks to recording, steering and the launcher.

The tracer intercepts the calls of targets, which are the modules, loops and taps that can be
recorded. A `Listener` says what to keep of each target's calls, and is told of backward passes and
events. A `Rewriter` changes the graph of a call, so that rules, such as a clamp, can change its
gradients. Applying rules is called steering.

An exception goes to `on_error` of the listeners for which the failed work was done. A recorder
warns, and training goes on. Steering raises, as a rule must not be skipped.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.trees import Path
from .._replay.layout import Layout
from .backward import BackwardPass, Graph
from .calls import Call, CallRules
from .events import TracerEvent
from .placeholders import PlaceholderGraph
from .spec import CaptureSpec
from .targets import Builtin, Target

LayerKernel: TypeAlias = Callable[[Tensor, list[Tensor], list[Any]], tuple[Tensor, ...]]
"""Runs one layer or cell on its input, initial states and weights."""


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One layer, with both its directions, in a call of a torch RNN module or cell."""

    target: Builtin
    kernel: LayerKernel
    index: int
    layout: Layout | None
    """None for a cell."""
    directions: int = 1
    has_bias: bool = True


class CallRewrite(ABC):
    """Changes the graph of one call, so that rules can act in its backward pass.

    The tracer calls `note_arguments`, then the methods for the kind of target, then `connect` if
    the call is part of a graph, and last `close`.
    """

    rules: CallRules
    """The rules that the finished `Call` will carry."""

    @abstractmethod
    def note_arguments(self, arguments: tuple[Any, ...]) -> None:
        """Receives the module's arguments, in the order of its signature."""

    @abstractmethod
    def for_kernel(self) -> "CallRewrite":
        """The rewrite of one kernel call that a subclass of a built-in makes during this call."""

    @abstractmethod
    def rewrite_arguments(self, arguments: Any, tensors: list[tuple[Path, Tensor]]) -> Any:
        """Returns the (args, kwargs) for a custom module. `tensors` are the tensors in them."""

    @abstractmethod
    def note_output(self, output: Any) -> None:
        """Receives what the module returned."""

    @abstractmethod
    def rewrite_output(self, output: Any, first_node: int) -> Any:
        """Returns what a custom module's caller gets in place of `output`."""

    @abstractmethod
    def rewrite_input(self, x: Tensor) -> Tensor:
        """Returns what a built-in or a tap uses in place of its input."""

    @abstractmethod
    def steers(self, layer: LayerSpec) -> bool:
        """Whether a built-in's layer must be run by `run_layer`."""

    @abstractmethod
    def run_layer(
        self, layer: LayerSpec, x: Tensor, initial: list[Tensor], weights: list[Any]
    ) -> tuple[Tensor, ...]:
        """Runs the layer's kernel, with a backward pass in which the rules act."""

    @abstractmethod
    def connect(self, call: Call) -> None:
        """Hooks the nodes that it added, so that their gradients go to the finished call."""

    @abstractmethod
    def close(self) -> None:
        """Undoes its changes to the caller's arguments."""


class Rewriter(ABC):
    """The rules of one or more listeners for one target."""

    @abstractmethod
    def join(self, later: "Rewriter") -> "Rewriter":
        """One rewriter for the rules of both, these first."""

    @abstractmethod
    def begin(self, spec: CaptureSpec, placeholders: PlaceholderGraph | None) -> CallRewrite:
        """Starts to rewrite one call. `placeholders` is set in a checkpoint's first pass."""


class PassListener:
    """What `Listener.on_backward` returns, to be called back during and after that pass."""

    def extend(self, graph: Graph) -> None:
        """Called before the engine runs a reentrant checkpoint's recomputed graph."""

    def finish(self) -> None:
        """Called when the engine has returned or raised."""


class AfterPass(PassListener):
    """A `PassListener` that only calls a function with the pass, when that has ended."""

    def __init__(self, function: Callable[[BackwardPass], None], backward: BackwardPass) -> None:
        self._function, self._backward = function, backward

    def finish(self) -> None:
        self._function(self._backward)


class LoopDemand(IntEnum):
    """How much a listener needs Python's loops to be traced until the next backward pass."""

    NONE = 0
    RECORD = 1
    """Trace the known loops, and look for new ones if the graph has changed."""
    SEARCH = 2
    """Look for new loops, but pause while the script does no autograd work."""
    ALL = 3
    """Look for new loops, and never pause, as none may be missed."""


class Listener(ABC):
    """A user of the tracer, such as a recorder. It is attached, and then subscribes to targets."""

    is_explicit = True
    """Whether the user created this listener, rather than `sidecar run`."""
    has_rules = False
    """Whether this listener changes gradients."""

    follows_passes = True
    """Whether `on_backward` is to be called."""
    follows_optimizers = False
    """Whether `on_optimizer_step` is to be called."""

    def is_active(self) -> bool:
        """Whether it may record or steer the next backward pass."""
        return True

    def spec(self, target: Target) -> CaptureSpec:
        """What to keep of a target's calls. The answer is cached until `Registry.invalidate`."""
        return CaptureSpec()

    def follows_compiled(self) -> bool:
        """Whether it records what runs inside `torch.compile` graphs before the next pass."""
        return False

    def loop_demand(self) -> LoopDemand:
        """How far it needs loops traced. Asked when it is attached, and after each pass."""
        return LoopDemand.NONE

    def rewriter(self, target: Target) -> Rewriter | None:
        """Its rules for a target, if it has any. The answer is cached like that of `spec`."""
        return None

    def on_backward(self, backward: BackwardPass) -> PassListener | None:
        """Called before the engine starts on any outermost backward pass."""
        return None

    def on_optimizer_step(self, optimizer: Any) -> None:
        """Called when any optimizer has stepped, or a GradScaler has skipped its step."""
        return None

    def on_event(self, event: TracerEvent) -> None:
        """Handles an event about one of its targets, or about the process."""
        return None

    @abstractmethod
    def on_error(self, error: Exception) -> None:
        """Handles an exception from work that was done for it. Raising stops the training."""


def guarded(listener: Listener, work: Callable[..., Any], *args: Any) -> Any:
    """Returns `work(*args)`. If that raises, it tells the listener and returns None."""
    try:
        return work(*args)
    except own_errors() as error:
        listener.on_error(error)
        return None
