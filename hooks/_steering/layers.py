"""A built-in layer or cell with rules, as one autograd node of ours.

Its forward pass is torch's kernel. Its backward pass is the replay's scan, which stops at each
timestep so that the rules can act.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.private import keeps_gates, onednn_gates, readable
from .._base.private_kernels import keeps_graph, suits_onednn
from .._graph.backward import BackwardPass
from .._graph.builtin_call import SavedLayer, fused_incoming
from .._graph.calls import Call, CallGradients
from .._graph.module_call import differs
from .._graph.protocols import LayerSpec
from .._graph.targets import Builtin
from .._graph.weights import SavedWeights, WeightsChanged
from .._intercept.process import TRACER
from .._replay.arithmetic import Bounds
from .._replay.family import Weights
from .._replay.layout import Layout
from .._replay.scan import Incoming, Replay, plain_maths
from .._replay.timestep import GradientHook
from .._replay.weights import input_gradient, weight_gradients
from .rules import Clamp, ClipNorm
from .ruleset import Match
from .steered_call import Action, SteeredCall

_WORTH_KEEPING = 1 << 22  # multiplications that it would take to make the gates again


class SteeredLayer:
    """One layer of one call. Its `tensors` are the input, the initial states and the weights."""

    def __init__(self, spec: LayerSpec, rules: SteeredCall, device_type: str) -> None:
        self.spec, self.rules, self.states = spec, rules, len(spec.target.family.states)
        self._device_type = device_type
        self._autocast: torch.dtype | None = None
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            self._autocast = torch.get_autocast_dtype(device_type)
        self._cudnn = bool(torch.backends.cudnn.enabled)
        self.saved: SavedWeights | None = None
        """The weights as the forward pass had them, until the graph is freed."""

    def apply(self, x: Tensor, initial: list[Tensor], weights: list[Any]) -> tuple[Tensor, ...]:
        """Runs the layer as one node of the graph."""
        if self._autocast is not None or not x.is_contiguous():
            x = x.clone()  # the kernel would have kept a copy, so the user may change x in place
        layout = self.spec.layout
        on_onednn = layout is not None and suits_onednn(x, initial, layout.is_ragged)
        self.saved = SavedWeights.shared(
            self.spec.target, weights, TRACER.passes.begun, is_needed=True, on_onednn=on_onednn
        )
        return _SteeredNode.apply(self, x, *initial, *weights)  # type: ignore[no-any-return, no-untyped-call]

    def split(self, tensors: Any) -> tuple[Any, list[Any], list[Any]]:
        """The input, the initial states and the weights, of `tensors` or of a list like them."""
        return tensors[0], list(tensors[1 : 1 + self.states]), list(tensors[1 + self.states :])

    def forward(self, tensors: list[Any]) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The kernel's outputs, and its gates if they are worth keeping."""
        x, initial, weights = self.split(tensors)
        if not self._are_gates_worth_keeping(x, initial, weights):
            return self.spec.kernel(x, initial, weights), None
        with torch.enable_grad():  # oneDNN keeps the gates only if it expects a backward pass
            outputs = self.spec.kernel(x.requires_grad_(), initial, weights)
        return tuple(tensor.detach() for tensor in outputs), onednn_gates(outputs[0])

    def _are_gates_worth_keeping(self, x: Tensor, initial: list[Tensor], weights: Any) -> bool:
        layout = self.spec.layout
        if layout is None or not layout.dense or self.states != 2:
            return False
        is_large = layout.rows * weights[1].numel() >= _WORTH_KEEPING
        is_projected = initial[0].shape != initial[1].shape  # oneDNN has no projection
        return is_large and not is_projected and keeps_gates(x)

    def differentiable_backward(self, tensors: Any, needed: Any, grads: Any) -> list[Tensor | None]:
        """Rules leave a `create_graph` pass alone, so autograd differentiates the kernel itself."""
        assert self.saved is not None
        if self.saved.note_backward() is not None and readable(tensors[0]):
            raise WeightsChanged
        # Views, so that the user's hooks do not fire and a tensor given twice is told apart.
        tensors = [t.view_as(t) if need else t for t, need in zip(tensors, needed, strict=True)]
        outputs = self._run_again(tensors)
        reached = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
        roots, given = zip(*reached, strict=True)
        wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
        found = iter(
            torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True)
        )
        return [next(found) if need else None for need in needed]

    def _run_again(self, tensors: Any) -> tuple[Tensor, ...]:
        """Runs the kernel with autocast and cuDNN as they were in the forward pass.

        Users turn cuDNN off there, so that they can take second derivatives.
        """
        cudnn = bool(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = self._cudnn
        try:
            is_cast = self._autocast is not None
            with torch.autocast(self._device_type, self._autocast, enabled=is_cast):
                return self.spec.kernel(*self.split(tensors))
        finally:
            torch.backends.cudnn.enabled = cudnn

    def scan(
        self, output: Tensor, gates: Tensor | None, tensors: Any, needed: Any, grads: Any
    ) -> list[Tensor | None]:
        """The gradient of each of `tensors`, with the rules applied at every timestep."""
        spec, reached = self.spec, self.rules.reached()
        x, initial, _ = self.split(tensors)
        assert self.saved is not None
        changed, weights = self.saved.note_backward(), self.saved.flat
        needs_x, _, needs_weights = self.split(needed)
        layer = SavedLayer(x, initial, output, None, gates)
        each = len(weights) // spec.directions
        gradients = reached[0].gradients_of(reached[1]) if reached else None
        to_x: Tensor | None = None
        to_initial: list[list[Tensor]] = []
        to_weights: list[Tensor | None] = []
        for direction in range(spec.directions):
            site = spec.index * spec.directions + direction
            own = slice(direction * each, (direction + 1) * each)
            if spec.layout is None:
                incoming = Incoming([None] * self.states, list(grads))
            else:
                incoming = fused_incoming(grads, direction, spec.directions)
            named = Weights.of(weights[own], spec.has_bias)
            tape = layer.tape(spec.target.family, spec.layout, named, direction)
            layout = tape.layout
            if changed is not None:
                tape.backward_weights = Weights.of(changed[own], spec.has_bias)
            hooks = _scan_hooks(self.rules, *reached, site, layout) if reached else {}
            found = Replay(tape).backward(incoming, hooks)
            if needs_x or "input" in hooks:
                found.input = input_gradient(found)
                if "input" in hooks:
                    for t in reversed(range(layout.steps)):
                        hooks["input"](t, found.input[layout.offsets[t] : layout.offsets[t + 1]])
                to_x = found.input if to_x is None else to_x + found.input
            to_initial.append(found.initial)
            to_weights += weight_gradients(found, spec.has_bias, needs_weights[own])
            if gradients is not None and gradients.is_recorded:
                gradients.scans[site] = found
        if gradients is not None and gradients.is_recorded and to_x is not None:
            to_x = to_x.clone()  # what we hand on may become a `.grad`, and change
        return [to_x, *map(torch.stack, zip(*to_initial, strict=True)), *to_weights]


class _SteeredNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: SteeredLayer, *tensors: Any) -> tuple[Tensor, ...]:
        # Detached, or autocast would cache casts that have no graph.
        outputs, gates = layer.forward([None if t is None else t.detach() for t in tensors])
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(outputs[0], gates, *tensors)
        return tuple(tensor.clone() for tensor in outputs)  # the user may change them in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        output, gates, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(tensors))
        if torch.is_grad_enabled():
            return None, *ctx.layer.differentiable_backward(tensors, needed, grads)
        found = plain_maths(ctx.layer.scan, output, gates, tensors, needed, grads)
        # a SideBackward runs before the real pass
        if not (keeps_graph() or TRACER.passes.is_paused()):
            ctx.layer.saved = None
        sent: list[Tensor | None] = [None] * len(tensors)
        for k, (grad, like) in enumerate(zip(found, tensors, strict=True)):
            if needed[k] and grad is not None:
                sent[k] = grad.to(like.dtype).view(like.shape)
        return None, *sent


def _scan_hooks(
    rules: SteeredCall, backward: BackwardPass, call: Call, site: int, layout: Layout
) -> dict[str, GradientHook]:
    """The hook for each signal that has rules, for one layer and direction."""
    assert isinstance(call.target, Builtin)
    family, gradients = call.target.family, backward.gradients_of(call)
    hooks: dict[str, GradientHook] = {}
    for signal in (*family.states, *family.gates, "input"):
        actions = rules.actions(backward, call, partial(_if_chosen, site, signal))
        if not actions:
            continue
        if gradients.is_recorded:
            hooks[signal] = _noting_changes(actions, layout, gradients, (site, signal))
        else:
            hooks[signal] = _as_bounds(actions) or partial(_apply, actions, layout)
    return hooks


def _if_chosen(site: int, signal: str, match: Match) -> str | None:
    if match.site.layer == site and match.rule.chooses(signal):
        return signal
    return None


def _as_bounds(actions: list[Action]) -> GradientHook | None:
    """If the actions are a single clamp, returns the scan's own faster clamp in their place."""
    rule = actions[0].rule
    if len(actions) > 1 or actions[0].scale is not None or not isinstance(rule, Clamp):
        return None
    bounds = rule.bounds(torch.float32)
    return Bounds(*bounds) if bounds == rule.bounds(torch.float64) else None


def _apply(actions: list[Action], layout: Layout, t: int, grad: Tensor) -> None:
    for action in actions:
        if layout.dense or isinstance(action.rule, Clamp | ClipNorm):  # they ignore the order
            action.apply(t, grad)
            continue
        # The user's function sees the whole batch in their order, with zeros for ended samples.
        whole = grad.new_zeros((layout.batch, grad.shape[-1]))
        present = slice(len(grad)) if layout.order is None else layout.order[: len(grad)]
        whole[present] = grad
        action.apply(t, whole)
        grad.copy_(whole[present])


def _noting_changes(
    actions: list[Action], layout: Layout, gradients: CallGradients, key: tuple[int, str]
) -> GradientHook:
    """A hook that applies the actions, and marks which elements changed for `clipped`."""

    def apply_and_note(t: int, grad: Tensor) -> None:
        before, changed = grad.clone(), gradients.changed
        _apply(actions, layout, t, grad)
        if key not in changed:
            changed[key] = grad.new_zeros((layout.rows, grad.shape[-1]), dtype=torch.bool)
        changed[key][layout.offsets[t] : layout.offsets[t + 1]] = differs(before, grad)

    return apply_and_note
