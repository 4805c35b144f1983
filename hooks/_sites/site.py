"""A site: a target, or one layer of it, under the name that one handle gives it."""

from dataclasses import dataclass
from typing import NamedTuple

from .._graph.names import SignalNames
from .._graph.sequences import CallPosition, Sequence
from .._graph.targets import Target


class Timesteps(NamedTuple):
    """The part of a sequence that one call covers."""

    sequence: Sequence
    first: int
    steps: int


@dataclass(frozen=True, slots=True)
class Site:
    """Where gradients are taken or changed."""

    path: str
    """The target's, which all layers of a fused module share."""
    target: Target
    names: SignalNames
    layer: int = 0
    """In a fused module, counting both directions."""
    named: bool = False
    """It is a site whether or not its calls form a sequence."""
    time_dim: int | None = None
    batch_dim: int | None = None
    suffix: str = ""

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.path + self.suffix

    def locate(self, position: CallPosition) -> Timesteps:
        """The timesteps of a call."""
        sequence, index = position.locate(self.named)
        first = sequence.start(index, self.time_dim)
        return Timesteps(sequence, first, sequence.start(index + 1, self.time_dim) - first)
