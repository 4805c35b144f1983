"""A built-in layer or cell under rules: its forward is torch's kernel, its backward our scan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.private import keeps_gates, onednn_gates
from .._replay.arithmetic import Bounds
from .._replay.chunk import Weights
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape, Replay, plain_maths
from .._replay.weights import input_gradient, weight_gradients
from .._trace import passes
from .._trace.builtin import fused_incoming, half
from .._trace.calls import Call
from .._trace.generic import differs
from .actions import Action
from .rules import Clamp

_Kernel = Callable[[Tensor, list[Tensor], list[Any]], tuple[Tensor, ...]]
_WORTH_KEEPING = 1 << 22  # multiplications that it would take to make the gates again


class Job:
    """One layer of one call. `layout` is None for a cell."""

    def __init__(self, kernel: _Kernel, layer: int, layout: Layout | None, has_bias: bool) -> None:
        self.kernel, self.layer, self.layout, self.has_bias = kernel, layer, layout, has_bias
        self.call: Call | None = None
        self.states = 0

    def apply(self, x: Tensor, initial: list[Tensor], weights: list[Any]) -> tuple[Tensor, ...]:
        self.states = len(initial)
        device = x.device.type
        self.autocast = (
            torch.get_autocast_dtype(device)
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            else None
        )
        if self.autocast is not None or not x.is_contiguous():
            x = x.clone()  # the kernel would have kept a copy, so the user may change x in place
        return _Steered.apply(self, x, *initial, *weights)  # type: ignore[no-any-return, no-untyped-call]

    def run(self, tensors: Any) -> tuple[Tensor, ...]:
        split = 1 + self.states
        return self.kernel(tensors[0], list(tensors[1:split]), list(tensors[split:]))

    def run_for_gates(self, tensors: list[Any]) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """oneDNN keeps an LSTM's gates only if it expects a backward pass."""
        if not self._worth_keeping(tensors):
            return self.run(tensors), None
        with torch.enable_grad():
            made = self.run([tensors[0].requires_grad_(), *tensors[1:]])
        return tuple(tensor.detach() for tensor in made), onednn_gates(made[0])

    def _worth_keeping(self, tensors: list[Any]) -> bool:
        if self.layout is None or not self.layout.dense or self.states != 2:
            return False
        x, h, c, _, weight_hh = tensors[:5]
        large = self.layout.rows * weight_hh.numel() >= _WORTH_KEEPING
        return large and h.shape == c.shape and keeps_gates(x)  # oneDNN has no projection


class _Steered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Any) -> tuple[Tensor, ...]:
        # Detached, or autocast would cache casts that have no graph.
        given = [None if tensor is None else tensor.detach() for tensor in tensors]
        made, gates = job.run_for_gates(given)
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(made[0], gates, *tensors)
        return tuple(tensor.clone() for tensor in made)  # the user may change them in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        output, gates, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(tensors))
        if torch.is_grad_enabled():
            return (None, *_differentiable(ctx.job, tensors, needed, grads))
        with plain_maths():
            found = _scan(ctx.job, output, gates, tensors, needed, grads)
        return (
            None,
            *(
                grad.to(like.dtype).view(like.shape) if need and grad is not None else None
                for grad, like, need in zip(found, tensors, needed, strict=True)
            ),
        )


def _differentiable(job: Job, tensors: Any, needed: Any, grads: Any) -> list[Tensor | None]:
    """Rules leave a `create_graph` pass alone, so autograd differentiates the kernel itself."""
    # Views, so that the user's hooks do not fire and a tensor given twice is told apart.
    tensors = [t.view_as(t) if need else t for t, need in zip(tensors, needed, strict=True)]
    with torch.autocast(tensors[0].device.type, job.autocast, enabled=job.autocast is not None):
        pairs = [pair for pair in zip(job.run(tensors), grads, strict=True) if pair[1] is not None]
    wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
    outputs, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _scan(
    job: Job, output: Tensor, gates: Tensor | None, tensors: Any, needed: Any, grads: Any
) -> list[Tensor | None]:
    call, now = job.call, passes.current()
    assert call is not None and call.track.kind is not None
    x, initial, flat = tensors[0], tensors[1 : 1 + job.states], tensors[1 + job.states :]
    layout = job.layout or Layout([len(x)], None, x.device)
    directions = 1 if job.layout is None else len(initial[0])
    each = len(flat) // directions
    recorded = now is not None and call.track in now.recorded
    to_x: Tensor | None = None
    to_initial, to_weights = [], list[Tensor | None]()
    for direction in range(directions):
        site = job.layer * directions + direction
        if job.layout is None:
            states, incoming = initial, Incoming([None] * job.states, list(grads))
        else:
            states = [state[direction] for state in initial]
            incoming = fused_incoming(grads, direction, directions)
        weights = Weights.of(flat[direction * each : (direction + 1) * each], job.has_bias)
        h = half(output, direction, directions)
        trace = LayerTape(
            call.track.kind, layout, bool(direction), weights, x.flatten(0, -2), states, h, gates
        )
        acts = {} if now is None else _acts(now, call, site, layout, recorded)
        flow = Replay(trace).backward(incoming, acts)
        if needed[0] or "input" in acts:
            flow.input = input_gradient(flow)
            for t in reversed(range(layout.steps)) if "input" in acts else ():
                acts["input"](t, flow.input[layout.offsets[t] : layout.offsets[t + 1]])
            to_x = flow.input if to_x is None else to_x + flow.input
        to_initial.append(flow.initial)
        wanted = needed[1 + job.states + direction * each :][:each]
        to_weights += weight_gradients(flow, job.has_bias, wanted)
        if now is not None and recorded:
            now.arrival(call).flows[site] = flow
    if recorded and to_x is not None:
        to_x = to_x.clone()  # what we hand on may become a `.grad`, and change
    return [to_x, *(torch.stack(state) for state in zip(*to_initial, strict=True)), *to_weights]


def _acts(
    now: passes.Pass, call: Call, site: int, layout: Layout, recorded: bool
) -> dict[str, Callable[[int, Tensor], None]]:
    assert call.track.kind is not None
    acts = {}
    for signal in (*call.track.kind.states, *call.track.kind.gates, "input"):
        actions = [a for s in call.plan.steerers for a in s.actions(now, call, site, (signal,))]
        if actions:
            changed = now.arrival(call).changed if recorded else None
            acts[signal] = _compose(actions, layout, changed, (site, signal))
    return acts


def _compose(
    actions: list[Action], layout: Layout, changed: dict[Any, Tensor] | None, key: Any
) -> Callable[[int, Tensor], None]:
    rule = actions[0].rule
    if len(actions) == 1 and changed is None and actions[0].scale is None and type(rule) is Clamp:
        low, high = rule._bounds(torch.float32)
        if [low, high] == rule._bounds(torch.float64):
            return Bounds(low, high)

    def act(t: int, grad: Tensor) -> None:
        before = None if changed is None else grad.clone()
        for action in actions:
            if layout.dense or action.any_order:
                action(t, grad)
            else:
                _in_callers_order(action, t, grad, layout)
        if changed is not None and before is not None:
            if key not in changed:
                changed[key] = grad.new_zeros((layout.rows, grad.shape[-1]), dtype=torch.bool)
            changed[key][layout.offsets[t] : layout.offsets[t + 1]] = differs(before, grad)

    return act


def _in_callers_order(action: Action, t: int, grad: Tensor, layout: Layout) -> None:
    """The user's function sees the whole batch, with zeros for the samples that have ended."""
    whole = grad.new_zeros((layout.batch, grad.shape[-1]))
    present = slice(len(grad)) if layout.order is None else layout.order[: len(grad)]
    whole[present] = grad
    action(t, whole)
    grad.copy_(whole[present])
