"""Traces a subclass of a built-in whose `forward` does not call torch's kernel.

Most become ordinary custom modules. But a subclass of LSTMCell may make `h` and `c` in one autograd
node. A hook on that `c` misses the gradient through `h`, which only the LSTM's equations can add.
So the subclass is treated as an LSTMCell for as long as its output matches.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sidecar.terms.guards import own_errors

from .._base.private import own_parameters
from .._graph.protocols import CallRewrite
from .._graph.targets import Builtin, CustomModule, Target
from . import cells
from .registry import Entry
from .running import CallContext
from .tracer import TRACER

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def trace_as_lstm_cell(
    context: CallContext, rewrite: CallRewrite | None, first_node: int, arguments: Any, output: Any
) -> Any:
    """Traces the call as LSTMCell's, and gives the output to return. None if it is not one."""
    target = context.target
    assert isinstance(target, Builtin)
    args = _kernel_arguments(context, arguments, output)
    if args is None or not _agree(args, output):
        if target.matches_builtin:
            treat_as_custom(target)
            raise RuntimeError(
                f"{type(target.module).__name__} began by computing what LSTMCell does, and then "
                "did not. Derive it from nn.Module, and use the signals output.0 and output.1"
            )
        return None
    target.matches_builtin = True
    if rewrite is not None and rewrite.steers(cells.layer_spec(target, torch.lstm_cell)):
        return cells.run(context, rewrite.for_kernel(), torch.lstm_cell, args)
    cells.trace(context, None, first_node, args, tuple(output))
    return output


def treat_as_custom(target: Target) -> Entry:
    """Replaces a module's `Builtin` target by a `CustomModule`."""
    entry = TRACER.registry.add(target, target.module)
    if entry.target is target:
        entry.target = CustomModule(target.module)
        TRACER.registry.invalidate([target])
        TRACER.note_changed(entry)
        TRACER.refresh()
    return entry


def _kernel_arguments(context: CallContext, arguments: Any, output: Any) -> Any:
    """The arguments that `torch.lstm_cell` would take for this call. None if it is unlike one."""
    module = context.target.module
    if not isinstance(module, nn.LSTMCell) or not arguments or not _is_pair(output):
        return None
    parameters, (x, state) = own_parameters(module), (*arguments, None)[:2]
    is_plain = tuple(parameters) == _WEIGHTS and next(module.children(), None) is None
    # In a reentrant checkpoint's first pass there are no nodes to compare.
    is_one_node = output[0].grad_fn is output[1].grad_fn or context.first_pass is not None
    if not (is_plain and is_one_node and isinstance(x, Tensor) and x.dim() == 2):
        return None
    if state is None:
        state = (x.new_zeros((len(x), module.hidden_size)),) * 2
    if not _is_pair(state):
        return None
    return x, state, *parameters.values()


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(part, Tensor) and part.dim() == 2 for part in value)
    )


def _agree(args: Any, output: Any) -> bool:
    """Whether torch's kernel gives the same output, but for rounding."""
    weights = [None if weight is None else weight.detach() for weight in args[2:]]
    try:
        with torch.no_grad():
            expected = torch.lstm_cell(args[0], args[1], *weights)  # type: ignore[arg-type]
    except own_errors(RuntimeError):
        return False  # its weights have other shapes
    close = 16 * torch.finfo(output[0].dtype).eps
    return all(
        ours.shape == theirs.shape
        and torch.allclose(ours, theirs.detach().to(ours), close, close, equal_nan=True)
        for ours, theirs in zip(expected, output, strict=True)
    )
