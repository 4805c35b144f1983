"""Under rules a stack runs one layer at a time, and cuDNN wants each layer's weights flat."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.devices import capturing
from .._base.private import version
from .._base.private_kernels import copy_all, flat_copies, wants_flat_weights
from .._graph.targets import Fused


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
    target: Fused, layer: int, originals: list[Tensor], weights: list[Tensor]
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
        copy_all(copies, [weight.detach() for weight in weights])
    else:
        copies = flat_copies(weights, target.family.mode, 1, bool(target.module.bidirectional))
        if all(isinstance(each, nn.Parameter) for each in originals) and not capturing():
            target.flat_weights[layer] = key, copies
    return list(_Copies.apply(copies, *weights))  # type: ignore[no-untyped-call]
