"""Holding a tensor until the backward pass is over, although the user may change it in place.

A copy per timestep would cost more than all the rest. So a site's first recorded step copies, and
notes whether the originals changed. If none did, later steps hold references, and check them.
"""

from torch import Tensor

from .._base.private import version


class ChangedInPlace(Exception):
    """A tensor that was held by reference no longer has its value."""


class Trust:
    """What is known of one module's tensors."""

    __slots__ = ("earned", "lost")

    def __init__(self) -> None:
        self.earned = self.lost = False


class Keeper:
    """The tensors of one call."""

    __slots__ = ("_copying", "_held", "_trust", "_versions")

    def __init__(self, trust: Trust, always_copy: bool) -> None:
        self._trust = None if always_copy or trust.lost else trust
        self._copying = self._trust is None or not trust.earned
        self._held: list[Tensor] = []
        self._versions = 0
        """Their sum, which any change raises."""

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()  # or the graph would hold itself, through our hook
        if self._trust is not None:
            self._held.append(tensor)
            self._versions += version(tensor)
        return tensor.clone() if self._copying else tensor

    def release(self) -> None:
        self._held.clear()
        self._versions = 0

    def check(self) -> None:
        trust = self._trust
        if trust is None:
            return
        if sum(map(version, self._held)) == self._versions:
            trust.earned = True
            return
        trust.lost = True
        if not self._copying:
            raise ChangedInPlace
