"""Wraps the kernels of torch's recurrent modules and cells, such as `torch._VF.lstm`."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.frames import first_argument, uses_locals_dict, variables_of
from .._base.private import eager, hidden_from_modes, is_compiling, pytree, seen_by_modes
from .._graph.protocols import CallRewrite
from .._graph.targets import Builtin, Fused
from . import cells, fused
from .contexts import context_for
from .patches import Function
from .running import CallContext, RunningCall
from .tracer import TRACER


def wrap_kernel(name: str, kernel: Function) -> Function:
    """Traces a kernel's calls as those of the built-in module that makes them."""

    @eager
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or kwargs:
            return kernel(*args, **kwargs)
        if (logged := TRACER.thread.kernel_call) is not None:
            logged += (args, kernel(*args))
            return logged[-1]
        return hidden_from_modes(_run, name, seen_by_modes(kernel), sys._getframe(1), args)

    return run


def _run(name: str, kernel: Function, caller: FrameType, args: Any) -> Any:
    """Finds the module that is calling a kernel, and runs the kernel with or without tracing."""
    calls = TRACER.thread.calls
    call = calls[-1] if calls and _uses(calls[-1].target, name) else None
    if call is not None and call.target.has_torch_forward:
        context, rewrite = call.context, call.rewrite
    else:
        context, rewrite = _begin(name, call, caller, args)
    if context is None:
        return kernel(*args)
    target = context.target
    if not isinstance(target, Fused):
        return cells.run(context, rewrite, kernel, args)
    result = fused.run(context, rewrite, kernel, args, _sample_order(call, caller, args))
    if context.is_checkpointed and context.first_pass is None and not context.is_repeat:
        size = result[0].nbytes * target.module.num_layers
        target.undoes_checkpoint = not TRACER.passes.has_room_for(size)
    return result


def _uses(target: object, kernel_name: str) -> bool:
    return isinstance(target, Builtin) and target.kernel_name == kernel_name


def _begin(
    name: str, call: RunningCall | None, caller: FrameType, args: Any
) -> tuple[CallContext | None, CallRewrite | None]:
    """Decides how to trace a kernel call from a subclass's `forward`, or from an unwrapped one.

    If `forward` was bound before the handle opened, the module is the calling frame's `self`.
    """
    entry = TRACER.find(first_argument(caller) if call is None else call.target.module)
    if entry is None or not _uses(entry.target, name):
        return None, None
    if call is not None:
        call.ran_kernel = True
    context = context_for(entry)
    if context is None:
        return None, None
    if call is not None and call.rewrite is not None:
        return context, call.rewrite.for_kernel()
    rewrite = context.begin_rewrite()
    if rewrite is not None:
        rewrite.note_arguments(args[:2])
    return context, rewrite


def _sample_order(call: RunningCall | None, caller: FrameType, args: Any) -> Tensor | None:
    """Finds the `sorted_indices` of a packed batch, which the kernel is not given."""
    if not fused.is_packed(args):
        return None
    packed = None
    if call is not None:
        packed = _packed_with(args[1], (*call.args, *call.kwargs.values()))
    if packed is None and not uses_locals_dict(caller.f_code):  # it was packed inside `forward`
        packed = _packed_with(args[1], variables_of(caller, caller.f_code.co_varnames).values())
    return None if packed is None else packed.sorted_indices


def _packed_with(batch_sizes: Tensor, values: Iterable[Any]) -> PackedSequence | None:
    for leaf in pytree.tree_leaves(list(values), is_leaf=lambda x: isinstance(x, PackedSequence)):
        if isinstance(leaf, PackedSequence) and leaf.batch_sizes is batch_sizes:
            return leaf
    return None
