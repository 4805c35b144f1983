"""A site: a target, or one layer of it, under the name that one handle gives it."""

from dataclasses import dataclass
from typing import NamedTuple

from sidecar.terms.sites import SiteKind, SiteStructure

from .._graph.names import SignalNames
from .._graph.sequences import CallPosition, Sequence
from .._graph.targets import BareTensor, Fused, Tap, Target
from .._intercept.loops.target import Loop
from .index import SiteIndex


class Timesteps(NamedTuple):
    """The part of a sequence that one call covers."""

    sequence: Sequence
    first: int
    steps: int


@dataclass(frozen=True, slots=True)
class Site:
    """A place where gradients are recorded or steered."""

    path: str
    """The target's path, which all layers of a fused module share."""
    target: Target
    names: SignalNames
    layer: int = 0
    """In a fused module: `depth * directions + direction`."""
    named: bool = False
    """It is a site whether or not its calls form a sequence."""
    time_dim: int | None = None
    batch_dim: int | None = None
    suffix: str = ""

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.path + self.suffix

    @property
    def reverse(self) -> bool:
        """Whether it is the reverse direction of a fused module's layer."""
        return bool(self.layer % self._directions)

    @property
    def depth(self) -> int:
        """Its layer in a fused module, which both directions share."""
        return self.layer // self._directions

    @property
    def _directions(self) -> int:
        return 2 if self.layer and getattr(self.target.module, "bidirectional", False) else 1

    def structure(self, index: SiteIndex) -> SiteStructure:
        """Describes its place in the model, for the readers."""
        kind, module = SiteKind.MODULE, self.path
        if isinstance(self.target, Fused):
            kind = SiteKind.FUSED
        elif isinstance(self.target, Tap | BareTensor):
            kind = SiteKind.TENSOR
        elif isinstance(self.target, Loop):
            owners = index.ancestors(self.target)
            kind, module = SiteKind.LOOP, index.paths[owners[0]] if owners else index.whole
        module = "" if module == index.whole else module
        return SiteStructure(kind, self.path, module, self.depth, self.reverse)

    def locate(self, position: CallPosition) -> Timesteps:
        """The timesteps of a call."""
        sequence, index = position.locate(self.named)
        first = sequence.start(index, self.time_dim)
        return Timesteps(sequence, first, sequence.start(index + 1, self.time_dim) - first)
