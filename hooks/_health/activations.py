"""Measures the fraction of gates that are saturated, and of ReLU units that are never active."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sidecar.terms.health import Measured

from .._base.devices import send
from .._base.private import Node, node_id
from .._base.private_nodes import RELU, SIGMOID, TANH, activation_output
from .._replay.scan import LayerTape, precise
from .check import HealthCollector

_FLAT = 0.99**0.5
"""Beyond this, the slope of tanh is under 1% of its maximum."""
_MOST_NODES = 48


def measure_layer(site: HealthCollector, tape: LayerTape) -> None:
    """Reports on the activations of a built-in, and on the size of its inputs."""
    kernel = tape.family.kernel
    site.report(Measured.GATES, len(tape.family.gates))
    site.report(Measured.BIASES, tape.weights.bias_ih is not None)
    if tape.h.dtype is torch.float16:
        site.report(Measured.FLOAT16, 1)
    x, h = (each.to(precise(each.dtype)) for each in _some_rows(tape))
    # A row of zeros is most likely padding, which would hide what the real inputs do.
    weights = x.any(1) + 1e-6
    weights = weights.div_(weights.sum()).to(x.dtype)
    site.report(Measured.INPUT_SIZE, (x.square().mean(1) @ weights).sqrt_(), len(x))
    if kernel == "rnn_relu":
        site.report(Measured.DEAD, tape.h.amax(0).le_(0).float().mean(), len(tape.h))
    else:
        is_flat = _before_tanh(tape, x, h.to(x.dtype)).abs_().gt_(2 * math.atanh(_FLAT))
        site.report(Measured.SATURATED, is_flat.mean(1) @ weights, len(x))


def _some_rows(tape: LayerTape) -> tuple[Tensor, Tensor]:
    """The input and the previous `h`, at rows spread over the timesteps and samples."""
    layout = tape.layout
    count = min(max((1 << 13) // tape.h.shape[-1], 16), 128)
    if layout.steps == 1:
        return tape.x[:count], tape.initial[0][:count]
    offsets, sizes = np.asarray(layout.offsets), np.asarray(layout.sizes)
    later = np.random.default_rng(0).integers(layout.batch, layout.rows, count)
    earlier = later - sizes[np.searchsorted(offsets, later, side="right") - 2]
    rows, previous = send(np.stack((later, earlier)), torch.int64, layout.device)
    if tape.reverse:
        rows, previous = previous, rows
    return tape.x.index_select(0, rows), tape.h.index_select(0, previous)


def _before_tanh(tape: LayerTape, x: Tensor, previous_h: Tensor) -> Tensor:
    """Each gate's pre-activation, doubled for tanh gates so that one threshold fits all."""
    weights, gates = tape.weights.cast(x.dtype), tape.family.gates
    from_x = linear(x, weights.weight_ih, weights.bias_ih)
    from_h = linear(previous_h, weights.weight_hh, weights.bias_hh)
    sums = from_x + from_h
    size = sums.shape[1] // len(gates)
    tanh = slice(2 * size, 3 * size) if len(gates) > 1 else slice(None)
    if tape.family.kernel == "gru":
        torch.addcmul(from_x[:, tanh], sums[:, :size].sigmoid(), from_h[:, tanh], out=sums[:, tanh])
    sums[:, tanh].mul_(2)
    return sums


def measure_nodes(site: HealthCollector, nodes: Iterable[Node]) -> None:
    """Like `measure_layer` for a custom loop. Reads the outputs that its graph nodes saved."""
    found = sorted((node for node in nodes if node.name() in (SIGMOID, TANH, RELU)), key=node_id)
    flat: list[Tensor] = []
    gates = 0
    largest: dict[int, Tensor] = {}
    for k in np.random.default_rng(0).permutation(len(found))[:_MOST_NODES]:
        output, name = activation_output(found[k]), found[k].name()
        if output.is_complex() or not (output.dim() and output.numel()):
            continue
        if name == RELU:
            units = output.reshape(-1, output.shape[-1]).amax(0)
            largest[len(units)] = torch.maximum(units, largest.get(len(units), units))
        else:
            flat.append(((2 * output - 1 if name == SIGMOID else output).abs() > _FLAT).sum())
            gates += output.numel()
    if flat:
        site.report(Measured.SATURATED, torch.stack(flat).sum() / gates, gates)
    if largest:
        units = torch.cat(list(largest.values()))
        site.report(Measured.DEAD, (units <= 0).float().mean(), len(units))
