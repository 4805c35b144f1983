"""A call of the kernel of nn.LSTM, nn.GRU or nn.RNN.

The kernel runs one layer at a time, with the dropout between them that it would have drawn itself.
That shows each layer's input and output, and on the CPU changes no bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.private import onednn_gates
from .._replay.layout import Layout
from .._steering.splices import Tether
from .._steering.steered import Job
from . import cudnn, placing, plans
from .builtin import OUTPUT, BuiltinCall, KeptWeights, Layer
from .calls import listen
from .graph import key_of
from .plans import thread
from .tracks import Plan, Track


@dataclass(slots=True)
class _Arguments:
    x: Tensor
    batch_sizes: Tensor | None
    initial: list[Tensor]
    weights: list[Tensor]
    has_bias: bool
    depth: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def of(cls, args: Any) -> "_Arguments":
        if not isinstance(args[3], list | tuple):  # not packed
            args = (args[0], None, *args[1:])
        x, batch_sizes, state, *rest = args
        return cls(x, batch_sizes, [state] if isinstance(state, Tensor) else list(state), *rest)

    def layout(self, order: Tensor | None) -> Layout:
        if self.batch_sizes is not None:
            return Layout(self.batch_sizes.tolist(), order, self.x.device)
        steps, batch = self.x.shape[:2][:: -1 if self.batch_first else 1]
        return Layout([batch] * steps, None, self.x.device)


@dataclass(slots=True)
class _Ran:
    start: float
    x: Tensor
    initial: list[Tensor]
    made: tuple[Tensor, ...]


def run(
    kernel: Callable[..., Any],
    args: Any,
    track: Track,
    plan: Plan,
    context: list[Any] | None,
    order: Tensor | None,
) -> Any:
    given, lo = _Arguments.of(args), placing.now()
    if not given.x.numel():
        return kernel(*args)
    layout, layers = given.layout(order), list[_Ran]()
    links: list[Job | Tether] = []
    if thread.segment is not None:
        result = kernel(*args)
    else:
        if given.training and given.dropout and given.depth > 1 and not thread.checkpointed:
            cudnn.prime_dropout(track, given.weights[0], lambda: kernel(*args))
        try:
            result = _by_layer(kernel, given, layout, track, plan, layers, links)
        except RuntimeError as error:
            if plan.steerers or thread.checkpointed:
                raise
            layers.clear()
            result = kernel(*args)  # if the fault is not ours, this raises it again
            plans.failed(plan, error)
            return result
    try:
        call = _observe(track, plan, lo, given, layout, layers, result)
    except Exception as error:
        plans.failed(plan, error)
        return result
    if call is not None:
        call.context = context
        for link in links:
            link.call = call
    return result


def _by_layer(
    kernel: Callable[..., Any],
    given: _Arguments,
    layout: Layout,
    track: Track,
    plan: Plan,
    layers: list[_Ran],
    links: list[Job | Tether],
) -> tuple[Tensor, ...]:
    directions, each = 1 + given.bidirectional, len(given.weights) // given.depth
    batch_sizes, options = given.batch_sizes, (given.has_bias, 1, 0.0, given.training)
    deep, both = given.depth > 1, given.bidirectional

    def one_layer(k: int, x: Tensor, initial: list[Tensor], weights: list[Any]) -> Any:
        state = initial if len(initial) > 1 else initial[0]
        if deep:
            originals = given.weights[k * each : (k + 1) * each]
            weights = cudnn.flattener(track, k, originals)(weights, x.shape[-1])
        if batch_sizes is None:
            return tuple(kernel(x, state, weights, *options, both, False))
        return tuple(kernel(x, batch_sizes, state, weights, *options, both))

    x = given.x.transpose(0, 1) if given.batch_first else given.x
    if (tether := Tether.of(track, plan)) is not None:
        x = tether.tie(x)
        links.append(tether)
    for k in range(given.depth):
        if k and given.training and given.dropout:
            x = torch.nn.functional.dropout(x, given.dropout)
        initial = [s.narrow(0, k * directions, directions) if deep else s for s in given.initial]
        weights, start = given.weights[k * each : (k + 1) * each], placing.now()
        if any(steerer.acts_on(track, k * directions, directions) for steerer in plan.steerers):
            job = Job(partial(one_layer, k), k, layout, given.has_bias)
            links.append(job)
            made = job.apply(x, initial, weights)
        else:
            made = one_layer(k, x, initial, weights)
        layers.append(_Ran(start, x, initial, made))
        x = made[0]
    finals = zip(*(layer.made[1:] for layer in layers), strict=True)
    return (
        x.transpose(0, 1) if given.batch_first else x,
        *(torch.cat(states) if deep else states[0] for states in finals),
    )


def _observe(
    track: Track,
    plan: Plan,
    lo: float,
    given: _Arguments,
    layout: Layout,
    layers: list[_Ran],
    result: tuple[Tensor, ...],
) -> BuiltinCall | None:
    steps = layout.steps if placing.edge_of(result[0]) is not None else 0
    place = placing.place_builtin(track, plan, lo, steps, given.x, given.initial, result[1:])
    if place is None or thread.segment is not None:
        return None
    place.outputs = [((OUTPUT,), key_of(result[0]))]
    call = BuiltinCall(track, plan, place)
    call.layout, call.directions, call.has_bias = layout, 1 + given.bidirectional, given.has_bias
    for k, ran in enumerate(layers):
        if ran.made[0].requires_grad:
            for slot, tensor in enumerate(ran.made):
                listen(call, (k, slot), tensor)
        if plan.recorders:
            call.layers.append(_keep(call, ran, given_by_user=k == 0, returned=ran is layers[-1]))
    if plan.recorders:
        call.weights = KeptWeights.of(call, given.weights)
    return call


def _keep(call: BuiltinCall, ran: _Ran, given_by_user: bool, returned: bool) -> Layer:
    """What passes between the layers is out of the user's reach."""
    layer, keep = Layer(), call.keeper.keep
    layer.x = keep(ran.x) if given_by_user else ran.x.detach()
    layer.output = keep(ran.made[0]) if returned else ran.made[0].detach()
    layer.gates = onednn_gates(ran.made[0])
    layer.initial = [keep(state) for state in ran.initial]
    layer.start, layer.given = ran.start, [key_of(state) for state in ran.initial]
    layer.made = {key_of(tensor): slot for slot, tensor in enumerate(ran.made)}
    return layer
