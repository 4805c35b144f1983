"""From the gradients of the gates to those of the input and the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .arithmetic import linear
from .family import Weights
from .scan import LayerGrads


def input_gradient(grads: LayerGrads) -> Tensor:
    """The gradient of the layer's input, `[rows, features]`."""
    if grads.input is not None:
        return grads.input
    replay = grads.replay
    rows = replay.x.new_empty(replay.x.shape)
    weight = replay.backward_weights.weight_ih
    for chunk, gates in grads.by_chunk():
        chunk.time.of(rows).copy_(linear(gates.input_side(), weight.t()))
    return rows


def factors(grads: LayerGrads, name: str) -> tuple[Tensor, Tensor | None]:
    """The rows whose outer products sum to a weight's gradient. A bias has only the first."""
    replay = grads.replay
    if name == "weight_ih":
        return grads.input_side, replay.x
    if name == "weight_hh":
        return grads.hidden_side, replay.rows([chunk.previous_h() for chunk in replay.chunks])
    if name == "weight_hr":
        return grads.states[0], replay.rows([gates.unprojected for gates in grads.gates])
    return (grads.input_side if name == "bias_ih" else grads.hidden_side), None


def weight_gradients(
    grads: LayerGrads, has_bias: bool, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each weight that is `wanted`, else None, in the kernel's order of weights."""
    names = [name for name in Weights._fields if has_bias or not name.startswith("bias")]
    names = names[: len(wanted)]
    chosen = {name for name, want in zip(names, wanted, strict=False) if want}
    if grads.gates[0].sides_alike:
        totals = _side_gradients(grads, ("ih", "hh"), chosen)
    else:
        totals = _side_gradients(grads, ("ih",), chosen) | _side_gradients(grads, ("hh",), chosen)
    if "weight_hr" in chosen:
        for chunk, gates in grads.by_chunk():
            assert gates.unprojected is not None
            dh = chunk.time.of(grads.states[0])
            totals["weight_hr"] = _add_outer(totals.get("weight_hr"), dh, gates.unprojected)
    return [totals.get(name) for name in names]


def _side_gradients(
    grads: LayerGrads, sides: tuple[str, ...], chosen: set[str]
) -> dict[str, Tensor]:
    """The gradients of the chosen weights and biases of `sides`, whose gates have one gradient.

    The weights of two such sides share one product, which is quicker than two.
    """
    weights = [f"weight_{side}" for side in sides if f"weight_{side}" in chosen]
    biases = [f"bias_{side}" for side in sides if f"bias_{side}" in chosen]
    product = None
    sums = []
    for chunk, gates in grads.by_chunk():
        side_grad = gates.input_side() if "ih" in sides else gates.hidden_side()
        if weights:
            operands = [chunk.x if name == "weight_ih" else chunk.previous_h() for name in weights]
            product = _add_outer(product, side_grad, torch.cat(operands, -1))
        if biases:
            sums.append(side_grad.sum((0, 1)))
    totals = {name: torch.stack(sums).sum(0) for name in biases}
    if product is not None:
        widths = [getattr(grads.replay.weights, name).shape[1] for name in weights]
        for name, part in zip(weights, product.split(widths, 1), strict=True):
            totals[name] = part.contiguous()
    return totals


def _add_outer(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total` plus the outer products of `left` and `right`, summed over timesteps and samples."""
    return linear(left.flatten(0, 1).t(), right.flatten(0, 1).t(), plus=total)
