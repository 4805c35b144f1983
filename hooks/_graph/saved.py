"""Holding a tensor until the backward pass is over, although the user may change it in place.

A copy per timestep would cost more than all the rest. So a site's first recorded step copies, and
notes whether the originals changed. If none did, later steps hold references, and check them.
"""

from collections.abc import Iterable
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


class InPlaceHistory:
    """What has been learnt about one target's tensors."""

    __slots__ = ("tensors", "weights_after", "weights_before")

    def __init__(self) -> None:
        self.tensors = InPlace.UNKNOWN
        self.weights_before = InPlace.UNKNOWN
        """Of a built-in: its weights change between a call and a backward pass through it."""
        self.weights_after = InPlace.UNKNOWN
        """They change, or are freed, before the step is reduced."""


class SavedTensors:
    """The tensors of one call."""

    __slots__ = ("_copies", "_held", "_in_place", "_versions")

    def __init__(self, in_place: InPlaceHistory, always_copy: bool) -> None:
        self._copies = always_copy or in_place.tensors is not _NEVER
        self._in_place: InPlaceHistory | None = in_place
        if self._copies and (always_copy or in_place.tensors is InPlace.SEEN):
            self._in_place = None  # there is nothing to check, or to learn
        self._held: list[Tensor] = []
        self._versions = 0
        """Their sum, which any change raises."""

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor to read after the backward pass: this one, detached, or a copy."""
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
        """Raises ChangedInPlace if a tensor that was not copied has changed."""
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
        """Lets go of the tensors."""
        self._held.clear()
        self._versions = 0
