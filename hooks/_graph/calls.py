"""One traced call, and the gradients that reached it.

The graph owns our hooks, and the hooks own the call. A call holds no node and no attached tensor,
so all that it keeps dies with the user's graph.
"""

from typing import Any, Protocol

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.trees import Path
from .names import Side
from .needs import Needs
from .saved import SavedTensors
from .sequences import CallPosition
from .targets import Target


class CallGradients:
    """What reached one call in one backward pass."""

    __slots__ = (
        *("before_rules", "changed", "failure", "grads"),
        *("is_recorded", "scans", "task", "weights"),
        *("approximate", "unstacked"),
    )

    def __init__(self, is_recorded: bool) -> None:
        self.is_recorded = is_recorded
        """Someone records the call's target in this pass. If not, nothing is kept."""
        self.grads: dict[Any, Tensor] = {}
        """By slot. Each type of call says what its slots are."""
        self.failure: Exception | None = None
        """Why a gradient could not be kept."""
        self.changed: dict[Any, Tensor] = {}
        """Which elements rules changed."""
        self.before_rules: dict[Any, Tensor] = {}
        """A custom call's output gradients as they arrived, since `reach` ignores rules."""
        self.scans: dict[int, Any] = {}
        """Of a steered built-in, by site: the `LayerGrads` that were its backward pass."""
        self.task = -1
        """Of a built-in that keeps its layers: the run of autograd's engine that reached it."""
        self.weights: list[Tensor | None] | None = None
        """What that run multiplied by, if that may not be what the forward pass did."""
        self.unstacked: Any = None
        """Of a built-in that ran whole: the `Unstacked`, once its layers have been rebuilt."""
        self.approximate: Tensor | bool = False
        """They were rebuilt with other dropout masks than training's. It may be on a device."""


class CallRules(Protocol):
    """The rules that act on one call. The nodes that steering adds find their call by it."""

    def apply(self, side: Side, paths: tuple[Path, ...], grad: Tensor) -> tuple[Tensor, Tensor]:
        """A custom call's gradient before the rules that edit it, and after."""


class Call:
    """One call of a target."""

    __slots__ = ("__weakref__", "needs", "position", "recorders", "rules", "saved", "target")

    def __init__(
        self,
        target: Target,
        position: CallPosition,
        needs: Needs,
        recorders: tuple[object, ...],
        rules: CallRules | None,
    ) -> None:
        self.target, self.position, self.needs, self.rules = target, position, needs, rules
        self.recorders = recorders
        """The listeners for which its tensors are kept."""
        self.saved = SavedTensors(target.in_place, needs.copies)

    def receive(self, gradients: CallGradients, slot: Any, grad: Tensor) -> Tensor:
        """Takes the gradient of one of the call's tensors, and returns what flows on."""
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
