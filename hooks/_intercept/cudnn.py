"""Running one layer of a stack on cuDNN, which wants each call's weights in one flat buffer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.devices import capturing
from .._base.private import flat_copies, version, wants_flat_weights
from .._base.trees import map_tensors
from .._graph.targets import Fused
from .patches import Function


class _Copies(torch.autograd.Function):
    """The copies of some weights, with the gradients of the originals."""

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


def flattened(
    target: Fused, layer: int, originals: list[Tensor], weights: list[Tensor], inputs: int
) -> list[Tensor]:
    """One layer's weights in a flat buffer, if cuDNN will run it. The user's are never re-pointed.

    `weights` are the module's `originals`, or detached views of them. Parameters keep one buffer,
    or a stepped module would hold a copy per timestep. It is refilled at every call, as a fused
    optimizer leaves no sign that it has changed them.
    """
    if not wants_flat_weights(originals[0]):
        return weights
    # An earlier graph may still need the buffer, if the parameters have moved or visibly changed.
    key = [(id(each), each.data_ptr(), version(each), each.dtype) for each in originals]
    known, copies = target.flat_weights.get(layer, (None, []))
    if known == key:
        for copy, weight in zip(copies, weights, strict=True):
            copy.copy_(weight.detach())
    else:
        copies = flat_copies(target.module, weights, inputs)
        if all(isinstance(each, nn.Parameter) for each in originals) and not capturing():
            target.flat_weights[layer] = key, copies
    return list(_Copies.apply(copies, *weights))  # type: ignore[no-untyped-call]


def set_up_dropout(target: Fused, kernel: Function, args: Any) -> None:
    """Runs the whole stack once. cuDNN sets up its dropout then, and waits for the device.

    Our layer-by-layer calls have no dropout, so that call could otherwise be in a graph capture.
    """
    if not target.has_dropout_state and not capturing():
        target.has_dropout_state = True
        with torch.no_grad():
            # Detached, or autocast would cache casts of the leaves that have no graph.
            kernel(*map_tensors(args, Tensor.detach))
