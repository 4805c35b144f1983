"""The interface of a backend, which reads per-timestep gradients from an RNN, GRU or LSTM layer.

A backend takes them from the real backward pass. If none can, the slower replay recomputes them.
"""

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
    """The gradient of each state (h, c) of one direction, with rows as in a PackedSequence."""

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
    """This direction's output, `[rows, features]`."""
    is_finite: bool
    """All its forward states are known to be finite."""
    replay: Callable[[], Replay]
    """Builds the replay, which is costly. It raises if the weights are no longer available."""

    def replayed(self) -> StateGradients:
        """Recomputes the gradients by replay, which works for any layer and needs no graph hook."""
        replay = self.replay()
        return StateGradients(replay.backward(self.incoming, keep=False).states, replay.states)


class LayerReader:
    """Reads the gradients of one layer of one call. It must not keep the graph alive."""

    def read(self, request: StateRequest) -> StateGradients | None:
        """Returns each state's total gradient, or None if unsure, so that the replay is used."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees the reader's tensors. Its hooks keep it alive while the user holds the loss."""


Backend: TypeAlias = Callable[[LayerRun], LayerReader | None]
"""Makes a layer's reader during the forward pass. Returns None for an unsupported layer."""
