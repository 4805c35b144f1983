"""A sink takes the results of one backward pass, a block at a time, and keeps what it needs.

A block is some timesteps of one signal at one site. `capture` keeps the blocks' values, and `watch`
their statistics. This file has what the two share.
"""

from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from sidecar.terms.signals import Group, group_of, is_gradient

from .._base.options import Scale
from .._replay.scan import precise
from .._signals.blocks import SignalBlock
from .._sites.site import Site
from .problems import Problems

Kept = TypeVar("Kept")


class Numbered(NamedTuple, Generic[Kept]):
    """A block, the number of its sequence within the step, and what the sink kept of it."""

    block: SignalBlock
    sequence: int
    kept: Kept


class StepSink(Generic[Kept]):
    """Collects the blocks of one pass. A subclass's `keep` decides what to keep of each."""

    statistics = False
    """Whether blocks should carry forward values, to count those that are not finite."""
    entering = False
    """Whether blocks should carry the `entering` column."""

    def __init__(self, problems: Problems, scale: Scale) -> None:
        self._problems, self.scale = problems, scale
        self.missed: list[str] = []
        """The reasons why signals could not be captured in this pass."""
        self.is_approximate = False
        """Some gradients were computed with other dropout masks than training's."""
        self.mismatches: set[Tensor] = set()
        """Like `is_approximate`, as boolean tensors that are still on their devices."""
        self._blocks: list[tuple[SignalBlock, Kept]] = []

    @property
    def is_empty(self) -> bool:
        """Whether it has been given no block."""
        return not self._blocks

    def keep(self, block: SignalBlock) -> Kept:
        """Returns what to keep of a block, and drops the block's tensors that are not needed."""
        raise NotImplementedError

    def add(self, block: SignalBlock) -> None:
        """Takes a block."""
        self._blocks.append((block, self.keep(block)))

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Warns that a signal of a site cannot be captured."""
        self.missed.append(reason)
        self._problems.miss(site.name, f"{signal}: {reason}")

    def note_approximate(self, approximate: Tensor | bool) -> None:
        """Notes whether one call was rebuilt with other dropout masks than training's."""
        if isinstance(approximate, Tensor):
            self.mismatches.add(approximate)
        else:
            self.is_approximate |= approximate

    def numbered(self) -> list[Numbered[Kept]]:
        """Numbers each module's sequences from 0, and sorts the blocks in forward order."""
        serials: dict[tuple[str, bool], set[int]] = {}
        for block, _ in self._blocks:
            serials.setdefault(_series(block), set()).add(block.sequence.serial)
        numbers = {s: n for of_module in serials.values() for n, s in enumerate(sorted(of_module))}
        starts = {path: min(of_module) for path, of_module in serials.items()}

        def order(each: Numbered[Kept]) -> tuple[int, int, int]:
            return starts[_series(each.block)], each.block.site.layer, each.sequence

        found = [Numbered(each, numbers[each.sequence.serial], kept) for each, kept in self._blocks]
        return sorted(found, key=order)


def _series(block: SignalBlock) -> tuple[str, bool]:
    """Blocks with the same key have their sequences numbered together."""
    return block.site.path, group_of(block.signal) is Group.INFLUENCE


def unscaled(values: Tensor, signal: str, scale: Scale) -> Tensor:
    """A signal without the loss scale, in at least float32: gradients are too small for float16."""
    values = values.to(precise(values.dtype))
    if scale is None or not is_gradient(signal):
        return values
    if isinstance(scale, Tensor):
        scale = scale.to(values.device, non_blocking=not values.is_cpu)
    return values / scale
