"""What the tracer tells listeners, apart from backward passes and failures."""

from dataclasses import dataclass
from enum import StrEnum

from torch import nn

from sidecar.terms.reasons import DropReason

from .targets import Tap, Target


class TracerEvent:
    """The base of all events. A listener ignores those that it does not know."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ModelChanged(TracerEvent):
    """A submodule or parameter has been added to one of the listener's modules, or replaced."""


@dataclass(frozen=True, slots=True)
class Joined(TracerEvent):
    """Some DDP's `join()` has ended: every rank has run out of inputs."""


@dataclass(frozen=True, slots=True)
class Reminder(TracerEvent):
    """Sent once, at the next call of any module, to a listener that called `Tracer.remind`."""


@dataclass(frozen=True, slots=True)
class TargetFound(TracerEvent):
    """A target is called for the first time. Only `Tracer.discoverer` gets this event."""

    target: Target


@dataclass(frozen=True, slots=True)
class TapCalled(TracerEvent):
    """A tap is called that the listener may want to adopt."""

    tap: Tap
    around: tuple[nn.Module, ...]
    """The modules whose methods are running, innermost first."""
    is_claimed: bool
    """One of those modules belongs to a `capture`, `watch` or `steer` that the user opened."""


@dataclass(frozen=True, slots=True)
class ModuleCopied(TracerEvent):
    """The `copy` module has just made a copy of some module."""

    source: nn.Module
    copy: nn.Module


@dataclass(frozen=True, slots=True)
class WeightsLoaded(TracerEvent):
    """The script has run `copy.load_state_dict(source.state_dict())`. Only under `sidecar run`."""

    source: nn.Module
    copy: nn.Module


@dataclass(frozen=True, slots=True)
class ChildAdded(TracerEvent):
    """Some module has been given a submodule. Only `Tracer.discoverer` gets this event."""

    parent: nn.Module
    child: nn.Module


@dataclass(frozen=True, slots=True)
class FunctionalCopyCalled(TracerEvent):
    """An unknown module is called whose weights are computed tensors, as a copy's are in MAML."""

    module: nn.Module


@dataclass(frozen=True, slots=True)
class GraphCalled(TracerEvent):
    """A compiled function that calls the listener's model has run, with no module around it."""

    name: str
    inputs: tuple[object, ...]
    outputs: object


class Obstacle(StrEnum):
    """Why a call cannot be traced, in words for the user."""

    ONLY_IN_BACKWARD = (
        "it runs only during backward. Of all checkpoints, use torch.utils.checkpoint"
    )
    CUDA_GRAPH = DropReason.CUDA_GRAPH.value
    TRANSFORM = "it runs under torch.func or jit.trace"
    CUDNN_DROPOUT = (
        "a rule runs its layers one at a time, with other dropout masks than a checkpoint's first "
        "pass drew. Put nn.Dropout between single layers, or leave out the checkpoint"
    )
    RECOMPUTED_DIFFERENTLY = (
        "a reentrant checkpoint recomputed other calls with gradients than it first made. Use "
        "use_reentrant=False"
    )
    OTHER_TRACER = (
        "a debugger or coverage is tracing, which hides loops without a module. Use Python 3.12 "
        "or later, run without it, or mark the state with tap()"
    )
    COMPILED_EARLIER = (
        "it runs inside a torch.compile graph that was not seen being compiled. Begin recording "
        "before the first call, or put @torch.compiler.disable on the function with the loop"
    )
    COMPILED_RULE = (
        "it runs inside a torch.compile graph, where no rule can act. Put @torch.compiler.disable "
        "on the function with the loop, and compile only what an iteration calls"
    )
    REENTRANT_LOOP = "its loop runs under a reentrant checkpoint. Use use_reentrant=False"


@dataclass(frozen=True, slots=True)
class CallHidden(TracerEvent):
    """A call of one of the listener's targets runs untraced."""

    target: Target
    obstacle: Obstacle | str


@dataclass(frozen=True, slots=True)
class LoopsHidden(TracerEvent):
    """Loops without a module run untraced."""

    owner: Target | None
    """The module whose code runs them, if that is known."""
    obstacle: Obstacle | str
    is_cut_short: bool = False
    """Tracing stopped part-way, so a sequence may lack its last timesteps."""
