"""Running one layer of a stack on cuDNN, which wants each call's weights in one flat buffer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.devices import capturing
from .._base.private import flat_copies, wants_flat_weights
from .tracks import Track

_buffers: weakref.WeakKeyDictionary[Track, dict[int, Any]] = weakref.WeakKeyDictionary()


class _StandFor(torch.autograd.Function):
    """The copies, with the gradients of the originals."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        made = tuple(copy.data for copy in copies)  # `.data`: a refill must not look like a change
        frozen = (new for new, old in zip(made, weights, strict=True) if not old.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return made

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, *grads)


def flattener(track: Track, layer: int, originals: list[Tensor]) -> Callable[..., list[Tensor]]:
    """What turns a layer's weights into flat ones. The user's parameters are never re-pointed.

    Parameters keep one buffer, or a stepped module would hold a copy per timestep. It is refilled
    at every call: a fused optimizer leaves no sign that it has changed them.
    """
    reusable = all(isinstance(weight, nn.Parameter) for weight in originals)
    key = [(id(weight), weight.device, weight.dtype) for weight in originals]

    def flatten(weights: list[Tensor], inputs: int) -> list[Tensor]:
        known, copies = _buffers.setdefault(track, {}).get(layer, (None, None))
        if reusable and known == key:
            for copy, weight in zip(copies, weights, strict=True):
                copy.copy_(weight.detach())
        else:
            copies = flat_copies(track.module(), weights, inputs)
            if reusable and not capturing():
                _buffers[track][layer] = key, copies
        return list(_StandFor.apply(copies, *weights))  # type: ignore[no-untyped-call]

    return flatten if wants_flat_weights(originals[0]) else lambda weights, _: weights


def prime_dropout(track: Track, like: Tensor, run_whole: Callable[[], Any]) -> None:
    """cuDNN sets up its dropout at the first call with any, and waits for the device to do so.

    Our layer-by-layer calls have none, so that call could otherwise be one in a graph capture.
    """
    state = _buffers.setdefault(track, {})
    if wants_flat_weights(like) and -1 not in state and not capturing():
        state[-1] = True
        with torch.no_grad():
            run_whole()
