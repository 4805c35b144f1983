"""What a backend is given, and what it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from ..families import Family
from ..layout import Layout
from ..scan import Incoming, LayerTape


@dataclass(frozen=True, slots=True)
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
    values: list[Tensor]
    """The states themselves."""


class LayerReader(Protocol):
    """A backend's hold on one layer of one call. It must not keep the graph alive."""

    def read(self, tape: LayerTape, incoming: Incoming) -> StateGradients | None:
        """The total gradients, after the backward pass. None hands over to the next backend."""


Backend: TypeAlias = Callable[[LayerRun], LayerReader | None]
"""Called in the forward pass. It gives None for a layer that it cannot read."""
