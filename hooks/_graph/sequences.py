"""Represents a recurrence as a chain of calls, and maps each call to its timesteps."""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._base.trees import Path
from .memory import SAMPLED_TIMESTEPS, StateSummary
from .nodes import Key
from .weight_sources import WeightSource


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """A chain of calls of one module or loop body, each of which depends on the one before."""

    serial: int = field(default_factory=itertools.count().__next__)
    """Sequences that began later have higher serials."""
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The shape of each call's first output. With a `time_dim`, it gives the timesteps."""
    direct: bool = True
    """For torch's own RNNs and cells: each call took the previous call's state unchanged."""
    checkpointed: bool = False
    ended: bool = False
    """A backward pass has freed its last call, so no call can continue it."""
    sampled: deque[dict[Path, Tensor]] | None = None
    """For a large sequence: small samples of the states of its last calls. Otherwise None."""
    _starts: dict[int, list[int]] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        """Whether some of its calls have `summaries` in place of their states."""
        return self.sampled is not None

    def start(self, index: int, time_dim: int | None) -> int:
        """The timestep at which the call with this index begins."""
        if time_dim is None:
            return index
        starts = self._starts.setdefault(time_dim, [0])
        for shape in self.shapes[len(starts) - 1 : index]:
            has_time = -len(shape) <= time_dim < len(shape)
            starts.append(starts[-1] + (shape[time_dim] if has_time else 1))
        return starts[index]

    def length(self, time_dim: int | None) -> int:
        """The number of timesteps."""
        return self.start(len(self.shapes), time_dim)


@dataclass(slots=True, eq=False, repr=False)
class CallOrder(Sequence):
    """The calls of a module that the user named as a site, in order, even if independent."""

    ends: list[int] = field(default_factory=list)
    """For each call, the id that the next autograd node would get when the call returned."""
    linked: bool = False
    """Some call depends on another, so the module is recurrent and this order is not used."""

    def part(self, calls: slice) -> "CallOrder":
        """The same order, with only some of its calls."""
        shapes, ends = self.shapes[calls], self.ends[calls]
        return CallOrder(serial=self.serial, shapes=shapes, ends=ends, linked=self.linked)


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class CallPosition:
    """One call's position in the autograd graph, in its `Sequence` and in its `CallOrder`.

    The call made the nodes with ids from `first_node` up to, but not including, `end_node`. A
    position holds no tensors of the graph, only their keys.
    """

    first_node: int
    end_node: int
    sequence: Sequence
    index: int
    previous: "CallPosition | None" = None
    order: CallOrder | None = None
    order_index: int = 0
    caller: "weakref.ref[CallPosition] | None" = None
    """The call that made this one, in a module that calls itself."""
    # Tuples: a loop makes a position per timestep, and the garbage collector counts every list.
    inputs: Items[tuple[Path, Key]] = ()
    outputs: Items[tuple[Path, Key]] = ()
    parameters: Items[tuple[str, Key]] = ()
    finals: tuple[Key | None, ...] = ()
    """The keys of a built-in's final states."""
    weight_source: WeightSource | None = None
    """Where its weights came from, if that is known."""
    summaries: dict[Any, StateSummary] | None = None
    """Set if the states were too large to keep: a summary of each, by slot. See memory.py."""

    def summarise(self, summaries: dict[Any, StateSummary]) -> dict[Any, Tensor]:
        """Sets `summaries`. Returns their samples, in a dict emptied SAMPLED_TIMESTEPS calls on."""
        self.summaries = {slot: each._replace(sample=None) for slot, each in summaries.items()}
        samples = {slot: each.sample for slot, each in summaries.items() if each.sample is not None}
        sampled = self.sequence.sampled = self.sequence.sampled or deque()
        if samples:
            sampled.append(samples)
            if len(sampled) > SAMPLED_TIMESTEPS:
                sampled.popleft().clear()
        return samples

    def locate(self, named: bool) -> tuple[Sequence, int]:
        """The call's sequence and index. A named module that is not recurrent uses call order."""
        if named and self.order is not None and not self.order.linked:
            return self.order, self.order_index
        return self.sequence, self.index

    def recomputed(self, first_node: int, end_node: int) -> "CallPosition":
        """A copy of the position, for the same call when a reentrant checkpoint recomputes it."""
        position = CallPosition(first_node, end_node, self.sequence, self.index)
        position.order, position.order_index = self.order, self.order_index
        return position
