"""What a backend is given, and what it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

from ..families import Family
from ..layout import Layout
from ..scan import Incoming, Replay


@dataclass(slots=True)
class LayerRun:
    """One layer's kernel call, just after it returned. Its tensors are still in the graph."""

    family: Family
    layout: Layout
    directions: int
    x: Tensor
    initial: list[Tensor]
    outputs: tuple[Tensor, ...]
    """The output, and then each final state."""


class StateGradients(NamedTuple):
    """For each state of one direction, as `[rows, features]`."""

    grads: list[Tensor]
    values: list[Tensor] | None
    """The states themselves. They may be left out if all are finite."""


@dataclass(slots=True)
class StateRequest:
    """Asks for the state gradients of one direction of a layer, after a backward pass."""

    direction: int
    task: int
    """The graph task id of that backward pass."""
    incoming: Incoming
    h: Tensor
    """What the direction returned, `[rows, features]`."""
    is_finite: bool
    """All its forward states are known to be finite."""
    replay: Callable[[], Replay]
    """Builds the replay, which is costly. It raises if the weights are no longer at hand."""

    def replayed(self) -> StateGradients:
        """The replay's answer. It works for every layer, and needs no hook on the graph."""
        replay = self.replay()
        return StateGradients(replay.backward(self.incoming, keep=False).states, replay.states)


class LayerReader:
    """Reads the gradients of one layer of one call. It must not keep the graph alive."""

    def read(self, request: StateRequest) -> StateGradients | None:
        """The total gradients. On any doubt it gives None, which hands over to the replay."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees its tensors. Its hooks keep it alive for as long as the user holds the loss."""


Backend: TypeAlias = Callable[[LayerRun], LayerReader | None]
"""Called in the forward pass. It gives None for a layer that it cannot read."""
