"""The call of a built-in module or cell, and what is kept of it for the backends."""

import weakref
from collections.abc import Sequence as Items
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.private import version
from .._replay.backends.interface import LayerReader
from .._replay.chunk import Weights
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape
from .calls import Call
from .nodes import Key
from .sequences import Sequence
from .targets import Builtin

OUTPUT, FINAL_H = range(2)
"""A call's slots are (layer, one of these). The final `c` follows `h`. A cell has no `OUTPUT`."""


class SavedWeights:
    """Copies of the weights that a kernel was given.

    Reading the module again could draw a new mask. And by the end of the backward pass, FSDP has
    freed them, or an optimizer that runs in a hook has changed them without a trace.
    """

    def __init__(self, weights: Items[Tensor | None]) -> None:
        self.flat = [None if weight is None else weight.detach().clone() for weight in weights]
        self.trained = [weight is not None and weight.requires_grad for weight in weights]
        self._originals = [(weakref.ref(w), version(w)) for w in weights if w is not None]

    @classmethod
    def shared(
        cls, target: Builtin, sequence: Sequence, weights: Items[Tensor | None]
    ) -> "SavedWeights":
        """The copies that the sequence's last call made, if they are still right, or new ones."""
        saved: SavedWeights | None = target.saved_weights.get(sequence.serial)
        if saved is None or not saved._are([weight for weight in weights if weight is not None]):
            saved = target.saved_weights[sequence.serial] = cls(weights)
        return saved

    def _are(self, weights: list[Tensor]) -> bool:
        pairs = zip(weights, self._originals, strict=False)
        return all(ref() is weight and version(weight) == then for weight, (ref, then) in pairs)


class LayerKeys(NamedTuple):
    """Where a layer lies in the graph, so that `reach` can be carried from call to call."""

    first_node: int
    initial: list[Key]
    slots: dict[Key, int]
    """The slot of each tensor that the layer returned."""


class SavedLayer(NamedTuple):
    """What the replay needs of one layer. A fused one's states are `[directions, samples, H]`."""

    x: Tensor
    initial: list[Tensor]
    output: Tensor
    keys: LayerKeys | None
    gates: Tensor | None = None
    """The kernel's own, if they can be had."""
    readers: tuple[LayerReader, ...] = ()
    """The backends that can give this layer's state gradients, best first."""


class BuiltinCall(Call):
    """A call of a built-in's kernel. It keeps nothing until `keep` is called."""

    __slots__ = ("layers", "weights")
    target: Builtin
    directions = 1
    has_bias = True
    c_is_total = False
    """The gradient at the hook on `c` includes the path through the same step's `h`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self.layers: Items[SavedLayer] = ()
        self.weights: SavedWeights | None = None

    def keep(self, layers: Items[SavedLayer], weights: Items[Tensor | None]) -> None:
        """Holds what the replay needs."""
        self.weights = SavedWeights.shared(self.target, self.position.sequence, weights)
        self.layers = layers

    def tape(self, site: int) -> LayerTape:
        """The replay's input for one site. `site` counts layers and directions together."""
        raise NotImplementedError

    def incoming(self, site: int, grads: dict[tuple[int, int], Tensor]) -> Incoming | None:
        """The gradients that enter one site, from those by slot. None if there are none."""
        layer = site // self.directions
        slots = [grads.get((layer, slot)) for slot in range(1 + len(self.target.family.states))]
        if all(grad is None for grad in slots):
            return None
        return self._incoming(slots, site % self.directions)

    def _incoming(self, slots: list[Tensor | None], direction: int) -> Incoming:
        raise NotImplementedError

    def frozen_signals(self, site: int) -> set[str]:
        """The signals of one site's weights that get no gradient."""
        if self.weights is None:
            return set()
        trained = Weights.of(self.weights.trained[self._weights_of(site)], self.has_bias)
        pairs = zip(Weights._fields, trained, strict=True)
        return {f"param.{name}" for name, is_trained in pairs if not is_trained}

    def _weights_of(self, site: int) -> slice:
        assert self.weights is not None
        each = len(self.weights.flat) // (len(self.layers) * self.directions)
        return slice(site * each, (site + 1) * each)

    def release(self) -> None:
        super().release()
        self.layers, self.weights = (), None


class CellCall(BuiltinCall):
    """One timestep of a cell."""

    __slots__ = ("c_is_total", "values")

    def __init__(self, *args: object, c_is_total: bool) -> None:
        super().__init__(*args)
        self.c_is_total = c_is_total
        self.values: Items[Tensor] = ()
        """The states that it returned, if statistics need them."""

    def tape(self, site: int) -> LayerTape:
        assert self.weights is not None
        layer = self.layers[0]
        layout = Layout([len(layer.x)], None, layer.x.device)
        weights = Weights._make((*self.weights.flat, None))
        family = self.target.family
        return LayerTape(family, layout, False, weights, layer.x, layer.initial, layer.output)

    def _incoming(self, slots: list[Tensor | None], direction: int) -> Incoming:
        states = slots[FINAL_H:]
        return Incoming(states, [None] * len(states), self.c_is_total)

    def release(self) -> None:
        super().release()
        self.values = ()


class FusedCall(BuiltinCall):
    """A call of `nn.LSTM`, `nn.GRU` or `nn.RNN`, on one timestep or many."""

    __slots__ = ("directions", "has_bias", "layout")

    def __init__(self, *args: object, layout: Layout, directions: int, has_bias: bool) -> None:
        super().__init__(*args)
        self.layout, self.directions, self.has_bias = layout, directions, has_bias

    def tape(self, site: int) -> LayerTape:
        assert self.weights is not None
        layer, direction = self.layers[site // self.directions], site % self.directions
        return LayerTape(
            self.target.family,
            self.layout,
            bool(direction),
            Weights.of(self.weights.flat[self._weights_of(site)], self.has_bias),
            layer.x.flatten(0, -2),
            [state[direction] for state in layer.initial],
            direction_rows(layer.output, direction, self.directions),
            layer.gates,
        )

    def _incoming(self, slots: list[Tensor | None], direction: int) -> Incoming:
        return fused_incoming(slots, direction, self.directions)


def direction_rows(output: Tensor, direction: int, directions: int) -> Tensor:
    """One direction's part of a layer's output, as `[rows, features]`."""
    return torch.chunk(output.flatten(0, -2), directions, -1)[direction]


def fused_incoming(grads: Items[Tensor | None], direction: int, directions: int) -> Incoming:
    """What enters one direction, from the gradients of a layer's output and final states."""
    output, *finals = grads
    rows: list[Tensor | None] = [None] * len(finals)
    if output is not None:
        rows[0] = direction_rows(output, direction, directions)
    return Incoming(rows, [None if grad is None else grad[direction] for grad in finals])
