"""A built-in layer or cell with rules, as one autograd node of ours.

Its forward pass is torch's kernel. Its backward pass is the replay's scan, which stops at each
timestep so that the rules can act.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.private import keeps_gates, onednn_gates, readable
from .._base.private_kernels import keeps_graph, suits_onednn
from .._graph.builtin_call import direction_rows, fused_incoming
from .._graph.protocols import LayerSpec
from .._graph.weights import SavedWeights, WeightsChanged
from .._intercept.process import TRACER
from .._replay.chunk import Weights
from .._replay.families import Family
from .._replay.layout import Layout
from .._replay.scan import Incoming, LayerTape, Replay, plain_maths
from .._replay.weights import input_gradient, weight_gradients
from .scan_hooks import scan_hooks
from .steered_call import SteeredCall

_WORTH_KEEPING = 1 << 22  # multiplications that it would take to make the gates again


class SteeredLayer:
    """One layer of one call. Its `tensors` are the input, the initial states and the weights."""

    def __init__(
        self,
        family: Family,
        kernel_layer: LayerSpec,
        rules: SteeredCall,
        states: int,
        device_type: str,
    ) -> None:
        self.family, self.kernel_layer, self.rules, self.states = (
            family,
            kernel_layer,
            rules,
            states,
        )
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
        layout = self.kernel_layer.layout
        on_onednn = layout is not None and suits_onednn(x, initial, layout.is_ragged)
        self.saved = SavedWeights.shared(
            self.kernel_layer.target,
            weights,
            TRACER.passes.begun,
            is_needed=True,
            on_onednn=on_onednn,
        )
        return _SteeredNode.apply(self, x, *initial, *weights)  # type: ignore[no-any-return, no-untyped-call]

    def split(self, tensors: Any) -> tuple[Any, list[Any], list[Any]]:
        """The input, the initial states and the weights, of `tensors` or of a list like them."""
        return tensors[0], list(tensors[1 : 1 + self.states]), list(tensors[1 + self.states :])

    def forward(self, tensors: list[Any]) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The kernel's outputs, and its gates if they are worth keeping."""
        x, initial, weights = self.split(tensors)
        if not self._are_gates_worth_keeping(x, initial, weights):
            return self.kernel_layer.kernel(x, initial, weights), None
        with torch.enable_grad():  # oneDNN keeps the gates only if it expects a backward pass
            outputs = self.kernel_layer.kernel(x.requires_grad_(), initial, weights)
        return tuple(tensor.detach() for tensor in outputs), onednn_gates(outputs[0])

    def _are_gates_worth_keeping(self, x: Tensor, initial: list[Tensor], weights: Any) -> bool:
        layout = self.kernel_layer.layout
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
        with self._settings_of_forward():
            outputs = self.kernel_layer.kernel(*self.split(tensors))
        reached = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
        roots, given = zip(*reached, strict=True)
        wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
        found = iter(
            torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True)
        )
        return [next(found) if need else None for need in needed]

    @contextmanager
    def _settings_of_forward(self) -> Iterator[None]:
        """Restores autocast and cuDNN as they were. Users turn cuDNN off for second derivatives."""
        cudnn = bool(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = self._cudnn
        try:
            is_cast = self._autocast is not None
            with torch.autocast(self._device_type, self._autocast, enabled=is_cast):
                yield
        finally:
            torch.backends.cudnn.enabled = cudnn

    def scan(
        self, output: Tensor, gates: Tensor | None, tensors: Any, needed: Any, grads: Any
    ) -> list[Tensor | None]:
        """The gradient of each of `tensors`, with the rules applied at every timestep."""
        kernel_layer, reached = self.kernel_layer, self.rules.reached()
        x, initial, _ = self.split(tensors)
        assert self.saved is not None
        changed, weights = self.saved.note_backward(), self.saved.flat
        needs_x, _, needs_weights = self.split(needed)
        layout = kernel_layer.layout or Layout([len(x)], None, x.device)
        each = len(weights) // kernel_layer.directions
        gradients = reached[0].gradients_of(reached[1]) if reached else None
        to_x: Tensor | None = None
        to_initial: list[list[Tensor]] = []
        to_weights: list[Tensor | None] = []
        for direction in range(kernel_layer.directions):
            site = kernel_layer.index * kernel_layer.directions + direction
            own = slice(direction * each, (direction + 1) * each)
            if kernel_layer.layout is None:
                states, incoming = initial, Incoming([None] * self.states, list(grads))
            else:
                states = [state[direction] for state in initial]
                incoming = fused_incoming(grads, direction, kernel_layer.directions)
            tape = LayerTape(
                *(
                    self.family,
                    layout,
                    bool(direction),
                    Weights.of(weights[own], kernel_layer.has_bias),
                ),
                *(
                    x.flatten(0, -2),
                    states,
                    direction_rows(output, direction, kernel_layer.directions),
                ),
                gates=gates,
            )
            if changed is not None:
                tape.backward_weights = Weights.of(changed[own], kernel_layer.has_bias)
            hooks = scan_hooks(self.rules, *reached, site, layout) if reached else {}
            found = Replay(tape).backward(incoming, hooks)
            if needs_x or "input" in hooks:
                found.input = input_gradient(found)
                if "input" in hooks:
                    for t in reversed(range(layout.steps)):
                        hooks["input"](t, found.input[layout.offsets[t] : layout.offsets[t + 1]])
                to_x = found.input if to_x is None else to_x + found.input
            to_initial.append(found.initial)
            to_weights += weight_gradients(found, kernel_layer.has_bias, needs_weights[own])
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
