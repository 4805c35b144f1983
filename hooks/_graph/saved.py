"""Holds tensors until the backward pass is over, although the user may change them in place.

A copy per timestep would cost more than all the rest of recording. So a site's first recorded step
copies, and notes whether the originals changed. If none did, later steps hold references, and check
their version counters.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from .._base.private import version


class ChangedInPlace(Exception):
    """A tensor that was held by reference no longer has its value."""


class InPlace(Enum):
    """Whether the user changes a target's tensors in place."""

    UNKNOWN = auto()
    NEVER = auto()
    SEEN = auto()


_NEVER = InPlace.NEVER  # looking up a member is slow, for something done at every timestep


@dataclass(slots=True, eq=False)
class InPlaceHistory:
    """What earlier steps have shown about in-place changes to one target's tensors."""

    tensors: InPlace = InPlace.UNKNOWN
    """Whether its inputs, outputs or their gradients are changed."""
    weights_before: InPlace = InPlace.UNKNOWN
    """For a built-in: whether its weights change between forward and backward."""
    weights_after: InPlace = InPlace.UNKNOWN
    """Whether its weights change, or are freed, before the step's signals are computed."""


class SavedTensors:
    """Keeps the tensors of one call, as copies or as references that it checks for changes."""

    __slots__ = ("_copies", "_held", "_in_place", "_versions")

    def __init__(self, in_place: InPlaceHistory, always_copy: bool) -> None:
        self._copies = always_copy or in_place.tensors is not _NEVER
        self._in_place: InPlaceHistory | None = in_place
        if self._copies and (always_copy or in_place.tensors is InPlace.SEEN):
            self._in_place = None  # there is nothing to check, or to learn
        self._held: list[Tensor] = []
        self._versions = 0
        """The sum of the version counters of `_held`. Any in-place change makes it larger."""

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns the tensor to read after the backward pass: this one detached, or a copy."""
        if tensor.requires_grad:
            tensor = tensor.detach()  # or the graph would hold itself, through our hook
        if self._in_place is not None:
            self._held.append(tensor)
            self._versions += version(tensor)
        return tensor.clone() if self._copies else tensor

    def keep_all(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """`keep` for several tensors, which is quicker once they are held by reference."""
        if self._copies:
            return [self.keep(tensor) for tensor in tensors]
        kept = list(map(Tensor.detach, tensors))
        self._held += kept
        self._versions += sum(map(version, kept))
        return kept

    def check(self) -> None:
        """Updates the `InPlaceHistory`. Raises ChangedInPlace if an uncopied tensor changed."""
        in_place = self._in_place
        if in_place is None:
            return
        if sum(map(version, self._held)) != self._versions:
            in_place.tensors = InPlace.SEEN
            if not self._copies:
                raise ChangedInPlace
        elif self._copies and in_place.tensors is InPlace.UNKNOWN:
            in_place.tensors = InPlace.NEVER

    def release(self) -> None:
        """Frees the tensors."""
        self._held.clear()
        self._versions = 0
