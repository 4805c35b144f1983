"""What the tracer tells listeners, apart from backward passes and failures."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from torch import nn

from sidecar.terms.reasons import DropReason

from .targets import Tap, Target


class Event:
    """The base of all events. A listener ignores those that it does not know."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ModelChanged(Event):
    """One of the listener's modules has gained or swapped a module or a parameter."""


@dataclass(frozen=True, slots=True)
class OptimizerStepped(Event):
    """Some optimizer has stepped, or a GradScaler has skipped its step."""

    optimizer: Any


@dataclass(frozen=True, slots=True)
class Joined(Event):
    """Some DDP's `join()` has ended: every rank has run out of inputs."""


@dataclass(frozen=True, slots=True)
class Reminder(Event):
    """A module is about to be called, and the listener asked to be reminded then."""


@dataclass(frozen=True, slots=True)
class TargetFound(Event):
    """A target is called for the first time. Only a listener that discovers models is told."""

    target: Target


@dataclass(frozen=True, slots=True)
class TapCalled(Event):
    """A tap is called that the listener may want to adopt."""

    tap: Tap
    around: tuple[nn.Module, ...]
    """The modules whose methods are running, innermost first."""
    is_claimed: bool
    """One of them belongs to a handle that the user opened."""


@dataclass(frozen=True, slots=True)
class ModuleCopied(Event):
    """The `copy` module has just made a copy of some module."""

    source: nn.Module
    copy: nn.Module


@dataclass(frozen=True, slots=True)
class FunctionalCopyCalled(Event):
    """A module that nobody listens to is called, with computed tensors for parameters."""

    module: nn.Module


class Obstacle(StrEnum):
    """Why a call cannot be traced, in words for the user."""

    ONLY_IN_BACKWARD = (
        "it runs only during backward. Of all checkpoints, use torch.utils.checkpoint"
    )
    CUDA_GRAPH = DropReason.CUDA_GRAPH.value
    TRANSFORM = "it runs under torch.func or jit.trace"
    CUDNN_DROPOUT = (
        "cuDNN draws the dropout between its layers, and under a checkpoint no other masks may be "
        "used. Set dropout=0 and put nn.Dropout between single layers, or leave out the checkpoint"
    )
    RECOMPUTED_DIFFERENTLY = (
        "a reentrant checkpoint recomputed other calls with gradients than it first made. Use "
        "use_reentrant=False"
    )


@dataclass(frozen=True, slots=True)
class CallHidden(Event):
    """A call of one of the listener's targets runs untraced."""

    target: Target
    obstacle: Obstacle
