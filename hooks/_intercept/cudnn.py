"""Gives cuDNN each layer's weights in a flat buffer, when rules make a stack run layer by layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.devices import capturing
from .._base.private import version
from .._base.private_kernels import copy_all, flat_copies, wants_flat_weights
from .._graph.targets import Fused


class _Copies(torch.autograd.Function):
    """Returns the flat copies of the weights, and sends their gradients to the originals."""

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
    """Returns one layer's weights as views of a flat buffer, if cuDNN will run the layer.

    `weights` are the module's `originals`, or detached views of them, and are left as they are.
    Parameters reuse one buffer, or a module called at each timestep would hold many copies. The
    buffer is refilled at every call, as a fused optimizer changes weights with no new version.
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
