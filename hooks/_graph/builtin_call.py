"""A call of nn.LSTM, nn.GRU, nn.RNN or one of their cells, with what the replay needs of it.

These kernels hide their per-timestep gradients. The replay (`_replay`) computes them again from a
layer's saved input, initial states, output and weights.
"""

from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import graph_task_id
from .._replay.backends.interface import LayerReader
from .._replay.family import Family, Weights
from .._replay.kernel import replay_of
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape, Replay
from .calls import Call, CallGradients, CallRules
from .nodes import Key
from .saved import SavedTensors
from .sequences import CallPosition
from .spec import CaptureSpec
from .targets import Builtin
from .weights import Flat, SavedWeights

OUTPUT, FINAL_H = range(2)
"""A slot names a tensor that a call returned, as (layer, OUTPUT) or (layer, FINAL_H).

An LSTM's final `c` is (layer, FINAL_H + 1). A cell has no OUTPUT.
"""
CELL_H, CELL_C = (0, FINAL_H), (0, FINAL_H + 1)


class LayerKeys(NamedTuple):
    """Where a layer lies in the graph, so that `reach` can be carried from call to call."""

    first_node: int
    initial: list[Key]
    slots: dict[Key, int]
    """The slot of each tensor that the layer returned."""


class SavedLayer(NamedTuple):
    """The saved tensors of one layer. A fused module's states are `[directions, samples, H]`."""

    x: Tensor
    initial: list[Tensor]
    output: Tensor
    keys: LayerKeys | None
    gates: Tensor | None = None
    """The gates that the kernel computed, if they can be read. Otherwise they are recomputed."""
    reader: LayerReader | None = None
    """A backend that reads the state gradients from the real backward pass, with no replay."""

    def tape(
        self, family: Family, layout: Layout | None, weights: Weights, direction: int
    ) -> LayerTape:
        """The replay's input for one direction of the layer. A cell has no `layout`."""
        if layout is None:
            layout = Layout([len(self.x)], None, self.x.device)
            return LayerTape(family, layout, False, weights, self.x, self.initial, self.output)
        x, initial = self.x.flatten(0, -2), [state[direction] for state in self.initial]
        h = direction_rows(self.output, direction, directions=self.initial[0].shape[0])
        return LayerTape(family, layout, bool(direction), weights, x, initial, h, self.gates)


class BuiltinCall(Call):
    """A call of a built-in's kernel. It keeps nothing until `keep` is called."""

    __slots__ = ("layers", "weights")
    target: Builtin
    layout: Layout | None = None
    """None for a cell."""
    directions = 1
    has_bias = True
    c_is_total = False
    """The gradient at the hook on `c` includes the path through the same step's `h`."""
    layers: Items[SavedLayer]
    weights: SavedWeights | None

    def keep(self, layers: Items[SavedLayer], weights: SavedWeights) -> None:
        """Holds what the replay needs."""
        self.layers, self.weights = layers, weights

    def receive(self, gradients: CallGradients, slot: Any, grad: Tensor) -> Tensor:
        if gradients.is_recorded:
            try:
                is_inner = slot[1] == OUTPUT and slot[0] + 1 < len(self.layers)
                kept = grad.detach() if is_inner else self.saved.keep(grad)  # no user sees that
                gradients.grads.update(self.by_layer(slot, kept))
                if self.weights is not None and gradients.task == -1:
                    gradients.task = graph_task_id()
                    gradients.weights = self.weights.note_backward()
            except own_errors() as error:
                gradients.failure = error
        return grad

    def by_layer(self, slot: tuple[int, int], grad: Tensor) -> dict[tuple[int, int], Tensor]:
        """Splits the gradient of a returned tensor into one for each layer's slot."""
        return {slot: grad}

    def as_initial(self, site: int, grad: Tensor) -> Tensor:
        """The gradient of one site's initial state, shaped like the tensor that was given."""
        return grad

    def replay(self, site: int, gradients: CallGradients) -> Replay:
        """The replay of one site, for the pass that gave `gradients`."""
        return replay_of(self.tape(site, gradients))

    def tape(self, site: int, gradients: CallGradients | None = None) -> LayerTape:
        """Builds the replay's input for one site, where `site` is `layer * directions + direction`.

        It uses the weights of the pass that gave `gradients`, or else of the latest pass. Raises
        ChangedInPlace if the weights were not copied, and have changed.
        """
        assert self.weights is not None
        layer, direction = divmod(site, self.directions)
        weights = self._named(self.weights.flat, site)
        tape = self.layers[layer].tape(self.target.family, self.layout, weights, direction)
        changed = self.weights.of_backward if gradients is None else gradients.weights
        if changed is not None:
            tape.backward_weights = self._named(changed, site)
        return tape

    def _named(self, flat: Flat | list[bool], site: int) -> Weights:
        """Picks one site's weights from the kernel's flat list, or from a list like it."""
        each = len(flat) // (len(self.layers) * self.directions)
        return Weights.of(flat[site * each : (site + 1) * each], self.has_bias)

    def incoming(self, site: int, grads: dict[tuple[int, int], Tensor]) -> Incoming | None:
        """The gradients that flow into one site from outside. None if `grads` has none."""
        layer = site // self.directions
        slots = [grads.get((layer, slot)) for slot in range(1 + len(self.target.family.states))]
        if all(grad is None for grad in slots):
            return None
        if self.layout is None:
            states = slots[FINAL_H:]
            return Incoming(states, [None] * len(states), self.c_is_total)
        return fused_incoming(slots, site % self.directions, self.directions)

    def frozen_signals(self, site: int) -> set[str]:
        """The signals of one site's weights that get no gradient."""
        if self.weights is None:
            return set()
        trained = self._named(self.weights.trained, site)
        pairs = zip(Weights._fields, trained, strict=True)
        return {f"param.{name}" for name, is_trained in pairs if not is_trained}


class CellCall(BuiltinCall):
    """One timestep of a cell."""

    __slots__ = ("c_is_total", "values")

    def __init__(
        self,
        target: Any,
        position: CallPosition,
        spec: CaptureSpec,
        recorders: tuple[object, ...],
        rules: CallRules | None,
    ) -> None:
        """It sets every field itself, to spare each timestep the call of `Call.__init__`."""
        self.target, self.position, self.spec, self.rules = target, position, spec, rules
        self.recorders, self.saved = recorders, SavedTensors(target.in_place, spec.copies)
        self.layers, self.weights, self.c_is_total = (), None, False
        self.values: Items[Tensor] = ()
        """The states that it returned, if statistics need them."""

    def release(self) -> None:
        self.saved.release()
        self.values, self.layers, self.weights, self.rules = (), (), None, None


class FusedCall(BuiltinCall):
    """A call of `nn.LSTM`, `nn.GRU` or `nn.RNN`, on one timestep or many."""

    __slots__ = ("directions", "has_bias", "layout")
    layout: Layout

    def __init__(self, *args: Any, layout: Layout, directions: int, has_bias: bool) -> None:
        Call.__init__(self, *args)
        self.layers, self.weights = (), None
        self.layout, self.directions, self.has_bias = layout, directions, has_bias

    def as_initial(self, site: int, grad: Tensor) -> Tensor:
        both_directions = grad.new_zeros((self.directions, *grad.shape))
        both_directions[site % self.directions] = grad
        return both_directions

    def release(self) -> None:
        super().release()
        for layer in self.layers:
            if layer.reader is not None:
                layer.reader.release()
        self.layers, self.weights = (), None


def direction_rows(output: Tensor, direction: int, directions: int) -> Tensor:
    """One direction's part of a layer's output, as `[rows, features]`."""
    rows = output.flatten(0, -2)
    return rows if directions == 1 else torch.chunk(rows, directions, -1)[direction]


def fused_incoming(grads: Items[Tensor | None], direction: int, directions: int) -> Incoming:
    """The gradients that flow into one direction, from those of a layer's results."""
    output, *finals = grads
    rows: list[Tensor | None] = [None] * len(finals)
    if output is not None:
        rows[0] = direction_rows(output, direction, directions)
    return Incoming(rows, [None if grad is None else grad[direction] for grad in finals])
