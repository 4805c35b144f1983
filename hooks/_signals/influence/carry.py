"""Carries gradients from one call's output back to its inputs, beside the real pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.private import LEAF, Node, node_id, without_autocast
from ..._graph.nodes import Key, key_at
from ..masks import nonzero
from ..shadow import Refused, Shadow
from .calls import Exit, Input, WholeCall
from .spread import Spread, middle

_ROUNDING = 1e-4  # of the peak. An FFT in float32 leaves 4e-8, and a scan in log space 5e-6.


class Axes(NamedTuple):
    """Where time and the samples are in a call's tensors."""

    time: int
    batch: int | None
    """None for a single sample."""

    def arranged(self, tensor: Tensor) -> Tensor:
        """A view as `[time, samples, ...]`."""
        if self.batch is None:
            return tensor.movedim(self.time, 0)[:, None]
        return tensor.movedim((self.time, self.batch), (0, 1))

    def inputs_of(self, call: WholeCall) -> list[Input]:
        """The inputs that have the timesteps and samples of the call's output."""
        axes = [self.time] if self.batch is None else [self.time, self.batch]

        def matches(shape: torch.Size) -> bool:
            dims = min(len(shape), len(call.shape))
            return all(axis < dims and shape[axis] == call.shape[axis] for axis in axes)

        return [each for each in call.inputs if matches(each.shape)]


class Carried(NamedTuple):
    """The `influence` on one input, in which the rows count back from each sample's origin."""

    number: int
    values: Tensor
    mask: Tensor


def way_back(call: WholeCall, start: Node) -> list[Node]:
    """The call's nodes that lie between its output and any of its inputs."""
    found, seen = [start], {None, start}
    for node in found:
        for source, _ in node.next_functions:
            if source not in seen and call.nodes.start <= node_id(source) != LEAF:
                seen.add(source)
                found.append(source)
    inputs = {each.key for each in call.inputs}
    way: dict[Node, None] = {}
    for node in sorted(found, key=node_id):
        for source, output in node.next_functions:
            if source in way or (source is not None and key_at(source, output) in inputs):
                way[node] = None
    return list(way)


class Carry:
    """One call in one pass. It sends each sample's origin back, and middle positions as probes."""

    def __init__(
        self,
        way_out: Exit,
        way: list[Node],
        recorded: list[Axes],
        probed: list[Axes],
        on_arrival: Callable[["Carry"], None],
    ) -> None:
        """`on_arrival` is called when the gradients have reached the inputs."""
        self.call, self._exit, self._on_arrival = way_out.call, way_out, on_arrival
        self._ids = set(map(node_id, way))
        self._start, self._left = max(self._ids), len(way)
        self._inputs = {each.key for each in self.call.inputs}
        self._recorded = {axes: Shadow() for axes in recorded}
        self._probed = {axes: Shadow() for axes in probed}
        self._origins: dict[Axes, Tensor] = {}
        self.has_begun = False
        self.refusal: str | None = None

    @property
    def has_arrived(self) -> bool:
        """Whether the engine has run every node on the way."""
        return not self._left

    def visit(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        """Called just before the engine runs a node of the way, with its real gradients."""
        with torch.no_grad(), without_autocast():
            if node_id(node) == self._start and (real := grads[self._exit.output]) is not None:
                self._begin(real.detach())
            if not self.has_begun or self.refusal is not None:
                return
            try:
                for shadow in (*self._recorded.values(), *self._probed.values()):
                    shadow.run(node)
                    self._drop_strays(shadow, node)
            except Refused as refused:
                self.refusal = str(refused)
                return
            self._left -= 1
            if self.has_arrived:
                self._on_arrival(self)
                self._recorded, self._probed = {}, {}

    def _drop_strays(self, shadow: Shadow, node: Node) -> None:
        """Frees the gradients that lead to no input, such as those of weights."""
        for source, output in node.next_functions:
            if source is not None and node_id(source) not in self._ids:
                key = key_at(source, output)
                if key not in self._inputs:
                    shadow.waiting.pop(key, None)

    def _begin(self, real: Tensor) -> None:
        self.has_begun = True
        if self._exit.view is not None:
            base, view = self._exit.view.zeros(real)
            base.copy_(real)
            real = view
        for axes, shadow in self._recorded.items():
            rows = axes.arranged(real)
            steps = torch.arange(len(rows), device=real.device)[:, None]
            origins = self._origins[axes] = torch.where(nonzero(rows, 2), steps, -1).amax(0)
            seed = axes.arranged(self._new_seed(shadow, real)).copy_(rows)
            seed.masked_fill_(_like_rows(steps != origins, rows), 0)
        for axes, shadow in self._probed.items():
            seed = self._new_seed(shadow, real).select(axes.time, middle(real.shape[axes.time]))
            # Not constant, which a normalisation would cancel. Not random, which would use a seed.
            counted = torch.arange(1, seed.numel() + 1, device=real.device, dtype=torch.float32)
            seed.copy_((counted.square() * 0.37).sin().view(seed.shape))

    def _new_seed(self, shadow: Shadow, real: Tensor) -> Tensor:
        """Puts zeros at the start of the way, and returns them in the shape of the output."""
        if self._exit.view is None:
            whole = seed = real.new_zeros(real.shape)
        else:
            whole, seed = self._exit.view.zeros(real)
        shadow.send((self._start, self._exit.output), whole)
        return seed

    def spreads(self) -> list[Spread]:
        """What became of each probe. On a device, this waits for the numbers."""
        found = []
        for axes, shadow in self._probed.items():
            grads = _arrived(shadow, [each.key for each in axes.inputs_of(self.call)])
            if grads:
                sizes = [grad.abs().movedim(axes.time, 0).flatten(1).amax(1) for grad in grads]
                rounding = max(_ROUNDING, 2 * torch.finfo(sizes[0].dtype).eps)
                found.append(Spread(axes.time, torch.stack(sizes).amax(0).tolist(), rounding))
        return found

    def influence(self, time: int) -> list[Carried]:
        """The gradient of each input, if it was recorded with time on this axis."""
        found = []
        for axes, shadow in self._recorded.items():
            if axes.time == time:
                for each in axes.inputs_of(self.call):
                    for grad in _arrived(shadow, [each.key]):
                        rows = _lined_up(axes.arranged(grad), self._origins[axes])
                        found.append(Carried(each.number, *rows))
        return found


def _arrived(shadow: Shadow, keys: list[Key]) -> list[Tensor]:
    return [shadow.waiting[key] for key in keys if key in shadow.waiting]


def _like_rows(mask: Tensor, rows: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (rows.dim() - 2))


def _lined_up(rows: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's rows from its origin backwards, and which of them exist."""
    steps, batch = (torch.arange(size, device=rows.device) for size in rows.shape[:2])
    positions = origins - steps[:, None]
    mask = positions >= 0
    values = rows[positions.clamp(min=0), batch]
    return values.masked_fill_(_like_rows(~mask, rows), 0), mask
