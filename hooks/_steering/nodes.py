"""Nodes that steering adds to the graph, to hand on the gradients that rules make."""

from typing import Any

import torch
from torch import Tensor

from .actions import InputSpec
from .rules import Route
from .steered_call import SteeredCall


class RouteNode(torch.autograd.Function):
    """Makes a call's input depend on the routes' parameters, and gives those their gradients.

    They get them through autograd, so that DDP's hooks see them arrive.
    """

    @staticmethod
    def forward(ctx: Any, rules: SteeredCall, routes: list[Route], x: Tensor, *_: Tensor) -> Tensor:
        ctx.rules, ctx.routes = rules, routes
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        routed = {}
        if (reached := ctx.rules.reached()) is not None:
            routed = ctx.rules.pending(reached[0]).routed
        return None, None, grads[0], *(routed.pop(route, None) for route in ctx.routes)


class SurrogateNode(torch.autograd.Function):
    """Connects a module's outputs to its inputs, even if the module is not differentiable.

    It takes the inputs and then the outputs, and returns copies of the outputs.
    """

    @staticmethod
    def forward(
        ctx: Any, rules: SteeredCall, inputs: list[InputSpec], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rules, ctx.inputs = rules, inputs
        return tuple(tensor.clone() for tensor in tensors[len(inputs) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sent: list[Tensor | None] = [None] * len(ctx.inputs)
        reached = ctx.rules.reached()
        if reached is not None and not reached[0].creates_graph:
            for action in ctx.rules.surrogates(*reached):
                for k, made in enumerate(action.surrogate(list(grads), ctx.inputs)):
                    if made is not None:
                        # The input's own hook puts it in place of all that arrives there.
                        sent[k] = action.pending.replaced[ctx.inputs[k].paths] = made
        return None, None, *sent, *grads
