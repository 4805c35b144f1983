"""One traced call, and the gradients that reached it.

The autograd graph owns our hooks, and the hooks own the call. A call holds no node and only
detached tensors, so everything that it keeps is freed with the user's graph.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.trees import Path
from .._replay.backends.interface import StateGradients
from .._replay.scan import LayerGrads, Replay
from .names import Side
from .saved import SavedTensors
from .sequences import CallPosition
from .spec import CaptureSpec
from .targets import Target


@dataclass(slots=True, eq=False, repr=False)
class CallGradients:
    """The gradients that one call received in one backward pass."""

    is_recorded: bool
    """Whether any listener records the call's target in this pass. If not, nothing is kept."""
    grads: dict[Any, Tensor] = field(default_factory=dict)
    """The gradient of each of the call's tensors. Each type of `Call` defines the slots."""
    failure: Exception | None = None
    """Why a gradient could not be kept."""
    changed: dict[Any, Tensor] = field(default_factory=dict)
    """Boolean masks of the elements that rules changed."""
    before_rules: dict[Any, Tensor] = field(default_factory=dict)
    """A custom call's output gradients as they arrived, since `reach` ignores rules."""
    scans: dict[int, LayerGrads] = field(default_factory=dict)
    """For a steered built-in: what its backward pass computed, by site."""
    task: int = -1
    """For a built-in: the graph task id of the backward call that reached it, or -1."""
    weights: list[Tensor | None] | None = None
    """The weights that this backward call used, if they may differ from the forward pass's."""
    unstacked: dict[int, StateGradients] | None = None
    """For a `StackCall`: the state gradients that `unstack` found, by site. None before it runs."""
    replays: dict[int, Replay] | None = None
    """For a `StackCall`: the replays that are small enough to keep, by site."""
    approximate: Tensor | bool = False
    """Whether the layers were rebuilt with other dropout masks than training used."""


class CallRules(Protocol):
    """The steering rules of one call, as far as the tracer needs to know them."""

    def apply(self, side: Side, paths: tuple[Path, ...], grad: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the rules to a custom module's gradient. Returns it before and after."""


class Call:
    """One call of a target."""

    __slots__ = ("__weakref__", "position", "recorders", "rules", "saved", "spec", "target")

    def __init__(
        self,
        target: Target,
        position: CallPosition,
        spec: CaptureSpec,
        recorders: tuple[object, ...],
        rules: CallRules | None,
    ) -> None:
        self.target, self.position, self.spec, self.rules = target, position, spec, rules
        self.recorders = recorders
        """The listeners for which its tensors are kept."""
        self.saved = SavedTensors(target.in_place, spec.copies)

    def receive(self, gradients: CallGradients, slot: Any, grad: Tensor) -> Tensor:
        """Called by our hook with the gradient of one slot. Returns the gradient to pass on."""
        if gradients.is_recorded:
            try:
                gradients.grads[slot] = self.saved.keep(grad)
            except own_errors() as error:
                gradients.failure = error
        return grad

    def release(self) -> None:
        """Frees the call's tensors, once autograd has freed its part of the graph."""
        self.saved.release()
        self.rules = None
