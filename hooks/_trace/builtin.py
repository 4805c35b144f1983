"""The call of a built-in module or cell: what is kept of it for the replay."""

import weakref
from collections.abc import Sequence as Items

import torch
from torch import Tensor

from .._base.private import version
from .._replay.chunk import Weights
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape
from .calls import Call
from .graph import Key
from .sequences import Place
from .tracks import Plan, Track

OUTPUT, FINAL_H = range(2)
"""A call's slots are (layer, one of these). The final `c` follows `h`. A cell has no `OUTPUT`."""


class KeptWeights:
    """Copies of the tensors that a kernel was given.

    Reading the module again could draw a new mask. And by the end of the backward pass, FSDP has
    freed them, or an optimizer that runs in a hook has changed them without a trace.
    """

    def __init__(self, weights: Items[Tensor | None]) -> None:
        self.flat = [None if weight is None else weight.detach().clone() for weight in weights]
        self.trained = [weight is not None and weight.requires_grad for weight in weights]
        self._seen = [(weakref.ref(w), version(w)) for w in weights if w is not None]

    @classmethod
    def of(cls, call: Call, weights: Items[Tensor | None]) -> "KeptWeights":
        serial = call.place.sequence.serial
        kept: KeptWeights | None = call.track.weights.get(serial)
        if kept is None or not kept._are([weight for weight in weights if weight is not None]):
            kept = call.track.weights[serial] = cls(weights)
        return kept

    def _are(self, weights: list[Tensor]) -> bool:
        pairs = zip(weights, self._seen, strict=False)
        return all(ref() is weight and version(weight) == then for weight, (ref, then) in pairs)


class Layer:
    """One layer of a call, in both directions. States are `[directions, samples, features]`."""

    __slots__ = ("c", "gates", "given", "initial", "made", "output", "start", "x")

    def __init__(self) -> None:
        self.x: Tensor
        self.initial: list[Tensor]
        self.output: Tensor
        self.c: Tensor | None = None
        """Of a cell. A fused kernel does not show it."""
        self.gates: Tensor | None
        self.start: float
        self.given: list[Key]
        self.made: dict[Key, int]


class BuiltinCall(Call):
    __slots__ = ("c_is_total", "directions", "has_bias", "layers", "layout", "weights")

    def __init__(self, track: Track, plan: Plan, place: Place) -> None:
        super().__init__(track, plan, place)
        self.layers: list[Layer] = []
        self.layout: Layout | None = None
        """None for a cell."""
        self.weights: KeptWeights | None = None
        self.directions, self.has_bias = 1, True
        self.c_is_total = False
        """`h` is made from `c` in the graph, as on the CPU, and not in one node with it."""

    def trace(self, site: int) -> LayerTape:
        """`site` counts layers and directions together."""
        assert self.weights is not None and self.track.kind is not None
        layer, direction = self.layers[site // self.directions], site % self.directions
        if self.layout is None:
            layout = Layout([len(layer.x)], None, layer.x.device)
            weights = Weights._make((*self.weights.flat, None))
            return LayerTape(
                self.track.kind, layout, False, weights, layer.x, layer.initial, layer.output
            )
        each = len(self.weights.flat) // (len(self.layers) * self.directions)
        return LayerTape(
            self.track.kind,
            self.layout,
            bool(direction),
            Weights.of(self.weights.flat[site * each : (site + 1) * each], self.has_bias),
            layer.x.flatten(0, -2),
            [state[direction] for state in layer.initial],
            half(layer.output, direction, self.directions),
            layer.gates,
        )

    def frozen(self, site: int) -> set[str]:
        """The signals of the weights that get no gradient."""
        if self.weights is None:
            return set()
        each = len(self.weights.trained) // (len(self.layers) * self.directions)
        trained = self.weights.trained[site * each : (site + 1) * each]
        named = zip(Weights._fields, Weights.of(trained, self.has_bias), strict=True)
        return {f"param.{name}" for name, flag in named if not flag}

    def incoming(self, site: int, grads: dict[tuple[int, int], Tensor]) -> Incoming | None:
        """None if the pass did not reach this site."""
        assert self.track.kind is not None
        layer, direction = divmod(site, self.directions)
        slots = [grads.get((layer, slot)) for slot in range(1 + len(self.track.kind.states))]
        if all(grad is None for grad in slots):
            return None
        if self.layout is None:
            return Incoming(slots[1:], [None] * len(slots[1:]), self.c_is_total)
        return fused_incoming(slots, direction, self.directions)

    def release(self) -> None:
        super().release()
        self.layers, self.weights = [], None


def half(output: Tensor, direction: int, directions: int) -> Tensor:
    """One direction's part of a layer's output, as rows."""
    return torch.chunk(output.flatten(0, -2), directions, -1)[direction]


def fused_incoming(grads: Items[Tensor | None], direction: int, directions: int) -> Incoming:
    output, *final = grads
    rows = [None if output is None else half(output, direction, directions), None]
    return Incoming(rows[: len(final)], [None if g is None else g[direction] for g in final])
