"""From the gradients of the gates to those of the input and the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .arithmetic import linear
from .chunk import Chunk, Weights
from .scan import LayerGrads


def input_gradient(flow: LayerGrads) -> Tensor:
    replay = flow.replay
    rows = replay.x.new_empty(replay.x.shape)
    for chunk in replay.chunks:
        chunk.span.of(rows).copy_(linear(chunk.input_side(), replay.weights.weight_ih.t()))
    return rows


def factors(flow: LayerGrads, name: str) -> tuple[Tensor, Tensor | None]:
    """The rows whose outer products sum to a weight's gradient. A bias has only the first."""
    if name == "weight_hr":
        return flow.states[0], flow.rows("unprojected")
    gates = flow.rows("input_side" if name.endswith("ih") else "hidden_side")
    if name.startswith("bias"):
        return gates, None
    return gates, flow.replay.x if name == "weight_ih" else flow.rows("h_before")


def weight_gradients(
    flow: LayerGrads, has_bias: bool, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """In the order in which the kernel takes the weights."""
    names = [name for name in Weights._fields if has_bias or not name.startswith("bias")]
    chosen = {name for name, want in zip(names, wanted, strict=False) if want}
    chunks, totals = flow.replay.chunks, dict[str, Tensor]()
    for sides in [("ih", "hh")] if chunks[0].sides_alike() else [("ih",), ("hh",)]:
        totals |= _of_sides(chunks, sides, chosen)
    for chunk in chunks if "weight_hr" in chosen else ():
        assert chunk.unprojected is not None
        dh = chunk.span.of(flow.states[0])
        totals["weight_hr"] = _add_products(totals.get("weight_hr"), dh, chunk.unprojected)
    return [totals.get(name) for name in names[: len(wanted)]]


def _of_sides(chunks: list[Chunk], sides: tuple[str, ...], chosen: set[str]) -> dict[str, Tensor]:
    """Sides whose gates have one gradient share one product, which is quicker than two."""
    weights = [name for side in sides if (name := f"weight_{side}") in chosen]
    biases = [name for side in sides if (name := f"bias_{side}") in chosen]
    product, sums = None, []
    for chunk in chunks:
        gates = chunk.input_side() if sides[0] == "ih" else chunk.hidden_side()
        if weights:
            sources = [chunk.x if name == "weight_ih" else chunk.h_before for name in weights]
            product = _add_products(product, gates, torch.cat(sources, -1))
        if biases:
            sums.append(gates.sum((0, 1)))
    totals = {name: torch.stack(sums).sum(0) for name in biases}
    if product is not None:
        parts = product.split([source.shape[-1] for source in sources], 1)
        totals |= {name: part.contiguous() for name, part in zip(weights, parts, strict=True)}
    return totals


def _add_products(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return linear(left.flatten(0, 1).t(), right.flatten(0, 1).t(), plus=total)
