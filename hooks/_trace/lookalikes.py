"""A subclass of LSTMCell with a kernel of its own, which makes `h` and `c` in one node.

A hook on such a `c` misses the path through `h`, and only the cell's maths can add it. So for as
long as the subclass returns what LSTMCell would, it is treated as one. Any other subclass that does
not call torch's kernel is a module like any other.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.private import own_parameters
from . import cells, plans
from .tracks import Plan, Track

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def adopt(
    track: Track, plan: Plan, lo: float, arguments: Any, output: Any, context: list[Any] | None
) -> Any:
    """The output to return. None, from now on, if this module is not the built-in after all."""
    args = _kernel_arguments(track.module(), arguments, output)
    if args is None or not _agree(args, output):
        was_standard, track.standard, track.kind = track.standard, False, None
        for client in track.clients:
            client.invalidate()
        if was_standard:
            raise RuntimeError(
                f"{type(track.module()).__name__} began by computing what LSTMCell does, and then "
                "did not. Derive it from nn.Module, and use the signals output.0 and output.1"
            )
        return None
    track.standard = True
    if any(steerer.acts_on(track, 0, 1) for steerer in plan.steerers):
        return cells.run(torch.lstm_cell, args, track, plan, context)
    cells.observe(track, plan, lo, args[0], list(args[1]), list(args[2:]), tuple(output))
    return output


def _kernel_arguments(module: nn.Module, arguments: Any, output: Any) -> Any:
    if not isinstance(module, nn.LSTMCell) or not 1 <= len(arguments) <= 2 or not _is_pair(output):
        return None
    parameters, (x, state) = own_parameters(module), (*arguments, None)[:2]
    plain = tuple(parameters) == _WEIGHTS and next(module.children(), None) is None
    # In a reentrant checkpoint's first pass there are no nodes to compare.
    one_node = output[0].grad_fn is output[1].grad_fn or plans.thread.segment is not None
    if not (plain and one_node and isinstance(x, Tensor) and x.dim() == 2):
        return None
    if state is None:
        state = (x.new_zeros((len(x), module.hidden_size)),) * 2
    return (x, state, *parameters.values()) if _is_pair(state) else None


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(part, Tensor) and part.dim() == 2 for part in value)
    )


def _agree(args: Any, output: Any) -> bool:
    weights = [None if weight is None else weight.detach() for weight in args[2:]]
    try:
        with torch.no_grad():
            expected = torch.lstm_cell(args[0], args[1], *weights)  # type: ignore[arg-type]
    except RuntimeError:
        return False  # its weights have other shapes
    close = 16 * torch.finfo(output[0].dtype).eps
    return all(
        ours.shape == theirs.shape
        and torch.allclose(ours, theirs.detach().to(ours), close, close, equal_nan=True)
        for ours, theirs in zip(expected, output, strict=True)
    )
