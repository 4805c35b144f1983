"""How many gates are saturated, and how many ReLUs never fire."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sidecar.terms.health import Measured

from .._base.devices import send
from .._base.private import Node
from .._base.private_health import RELU, SIGMOID, TANH, activation_output
from .._replay.scan import LayerTape, precise
from .._signals.collector import SitePass
from .measures import measure

_FLAT = 0.99**0.5
"""Beyond this, the slope of tanh is under 1% of its maximum."""
_MOST_NODES = 48


def measure_layer(at: SitePass, tape: LayerTape) -> None:
    """Reports on the activations of a built-in, and on the size of its inputs."""
    family = tape.family
    measure(at, Measured.GATES, tape.h.new_full((), len(family.gates)), 1)
    measure(at, Measured.BIASES, tape.h.new_full((), tape.weights.bias_ih is not None), 1)
    x, previous_h, h = (each.to(precise(each.dtype)) for each in _some_rows(tape))
    # A row of zeros is most likely padding, which would hide what the real inputs do.
    weights = (x != 0).any(1) + 1e-6
    weights /= weights.sum()
    measure(at, Measured.INPUT_SIZE, (x.square().mean(1) * weights).sum().sqrt(), len(x))
    if family.kernel == "rnn_relu":
        measure(at, Measured.DEAD, (tape.h.amax(0) <= 0).float().mean(), len(tape.h))
        return
    gates = h
    if family.kernel != "rnn_tanh":
        gates = _gates(tape, x, previous_h)
    saturated = (gates.abs() > _FLAT).float().mean(1)
    measure(at, Measured.SATURATED, (saturated * weights).sum(), len(x))


def _some_rows(tape: LayerTape) -> tuple[Tensor, Tensor, Tensor]:
    """The input, the previous `h` and `h`, at rows spread over the timesteps and samples."""
    layout = tape.layout
    count = min(max((1 << 13) // tape.h.shape[-1], 16), 128)
    if layout.steps == 1:
        return tape.x[:count], tape.initial[0][:count], tape.h[:count]
    offsets, sizes = np.asarray(layout.offsets), np.asarray(layout.sizes)
    later = np.random.default_rng(0).integers(layout.batch, layout.rows, count)
    earlier = later - sizes[np.searchsorted(offsets, later, side="right") - 2]
    rows, previous = send(np.stack((later, earlier)), torch.int64, layout.device)
    if tape.reverse:
        rows, previous = previous, rows
    x, h = tape.x.index_select(0, rows), tape.h.index_select(0, rows)
    return x, tape.h.index_select(0, previous), h


def _gates(tape: LayerTape, x: Tensor, previous_h: Tensor) -> Tensor:
    """The gates of an LSTM or a GRU, each from -1 to 1: a sigmoid is a tanh of half its sum."""
    weights = tape.weights.cast(x.dtype)
    from_x = linear(x, weights.weight_ih, weights.bias_ih)
    from_h = linear(previous_h.to(x.dtype), weights.weight_hh, weights.bias_hh)
    sums = (from_x + from_h).div_(2)
    size = sums.shape[1] // len(tape.family.gates)
    candidate = slice(2 * size, 3 * size)
    if tape.family.kernel == "gru":
        reset = torch.sigmoid(2 * sums[:, :size])
        sums[:, candidate] = from_x[:, candidate] + reset * from_h[:, candidate]
    else:
        sums[:, candidate] *= 2
    return sums.tanh_()


def measure_nodes(at: SitePass, nodes: list[Node]) -> None:
    """The same for a custom loop, from its sigmoid, tanh and ReLU nodes, before they are freed."""
    found = [node for node in nodes if node.name() in (SIGMOID, TANH, RELU)]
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
        measure(at, Measured.SATURATED, torch.stack(flat).sum() / gates, gates)
    if largest:
        units = torch.cat(list(largest.values()))
        measure(at, Measured.DEAD, (units <= 0).float().mean(), len(units))
