"""What stands in the place of the kernels of torch's recurrent modules and cells."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._base.private import eager, pytree
from .._graph.protocols import CallRewrite
from .._graph.targets import Builtin, Fused
from . import cells, fused
from .callers import first_argument
from .contexts import context_for
from .patches import Function
from .running import CallContext, RunningCall
from .tracer import Tracer


def wrap_kernel(tracer: Tracer, name: str, kernel: Function) -> Function:
    """Traces a kernel's calls as those of the built-in module that makes them."""

    @eager
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs:
            return kernel(*args, **kwargs)
        calls = tracer.thread.calls
        call = calls[-1] if calls else None
        if call is not None and call.loop is not None:
            return call.loop.run(kernel, args)
        if call is not None and not _uses(call.target, name):
            call = None
        if call is not None and call.target.has_torch_forward:  # type: ignore[attr-defined]
            context, rewrite = call.context, call.rewrite
        else:
            context, rewrite = _begin(tracer, name, call, sys._getframe(1), args)
        if context is None:
            return kernel(*args)
        if isinstance(context.target, Fused):
            order = _sample_order(call, sys._getframe(1), args)
            return fused.run(tracer, context, rewrite, kernel, args, order)
        return cells.run(tracer, context, rewrite, kernel, args)

    return run


def _uses(target: object, kernel_name: str) -> bool:
    return isinstance(target, Builtin) and target.kernel_name == kernel_name


def _begin(
    tracer: Tracer, name: str, call: RunningCall | None, caller: FrameType, args: Any
) -> tuple[CallContext | None, CallRewrite | None]:
    """Starts on a kernel call from a subclass's `forward`, or from one that we have not wrapped.

    A `forward` that was bound before the handle opened is the method of the calling frame.
    """
    entry = tracer.find(first_argument(caller) if call is None else call.target.module)
    if entry is None or not _uses(entry.target, name):
        return None, None
    if call is not None:
        call.ran_kernel = True
    context = context_for(tracer, entry)
    if context is None:
        return None, None
    if call is not None and call.rewrite is not None:
        return context, call.rewrite.for_kernel()
    rewrite = context.begin_rewrite()
    if rewrite is not None:
        rewrite.note_arguments(args[:2])
    return context, rewrite


def _sample_order(call: RunningCall | None, caller: FrameType, args: Any) -> Tensor | None:
    """The user's number of each sample of a packed batch, which the kernel is not given."""
    if not fused.is_packed(args):
        return None
    packed = None
    if call is not None:
        packed = _packed_with(args[1], (*call.args, *call.kwargs.values()))
    if packed is None:  # it was packed inside `forward`
        packed = _packed_with(args[1], caller.f_locals.values())
    return None if packed is None else packed.sorted_indices


def _packed_with(batch_sizes: Tensor, values: Iterable[Any]) -> PackedSequence | None:
    for leaf in pytree.tree_leaves(list(values), is_leaf=lambda x: isinstance(x, PackedSequence)):
        if isinstance(leaf, PackedSequence) and leaf.batch_sizes is batch_sizes:
            return leaf
    return None
