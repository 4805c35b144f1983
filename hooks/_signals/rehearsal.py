"""Runs the backward of a user's `autograd.Function` ahead of the real one, and leaves no trace.

A backward may free or overwrite what it saved, as kernels do, since it expects to run once. So it
gets a stand-in for its `ctx`, with copies of the tensors. Python state and random generators are
put back afterwards. A write to any other tensor is stopped before it happens.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import Node, function_of, graph_task_id, pytree
from .._base.private_functions import (
    OperationMode,
    accumulating_leaf,
    memory_id,
    tensors_in,
    written_by,
)
from .snapshot import Snapshot

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class Refused(Exception):
    """A node turned out not to be safe to run twice. The message says why."""


def rehearse(node: Node, grads: list[Tensor]) -> Any:
    """What the node's backward returns for `grads`, which it may change. Raises Refused."""
    context = _Context(node)
    guard = _WriteGuard([*grads, *context._copies.values()])
    snapshot = Snapshot(context, function_of(node), {grad.device for grad in grads})
    try:
        with guard:
            made = type(node).apply(context, *grads)
    except own_errors() as error:
        why = guard.stopped or f"fails when it runs on copies of what it saved ({error!r})"
        raise Refused(f"{node.name()} is on its way, and {why}") from error
    finally:
        snapshot.restore()
    if guard.stopped:  # the backward caught our exception
        raise Refused(f"{node.name()} is on its way, and {guard.stopped}")
    return made


class _Context(torch.autograd.function.FunctionCtx):
    """Stands in for a node as `ctx`."""

    __slots__ = ("_copies", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node
        self._copies: dict[int, Tensor] = {}
        own = {**vars(node), "saved_tensors": node.saved_tensors}
        vars(self).update(pytree.tree_map_only(Tensor, self._copy, own))

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return self._copies[id(tensor)]

    def __getattr__(self, name: str) -> Any:
        """What torch gives every `ctx`, such as `needs_input_grad`."""
        if not hasattr(type(self._node), name):
            raise AttributeError(name)
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        """The real backward still needs them."""


class _WriteGuard(OperationMode):
    """Lets a backward change only the tensors that it was given, and those that it makes."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._own = set(map(memory_id, given))
        self._outer_pass = graph_task_id()
        self.stopped: str | None = None
        """What the backward tried to do, if it was stopped."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (offence := self._offence(operation, args, kwargs)) is not None:
            self.stopped = offence
            raise Refused(offence)
        made = operation(*args, **kwargs)
        new = set(map(memory_id, tensors_in(made)))
        if operation is not torch.ops.aten.lift_fresh.default:  # the end of `torch.tensor(...)`
            new -= set(map(memory_id, tensors_in((args, kwargs))))
        self._own |= new
        return made

    def _offence(self, operation: Any, args: tuple[Any, ...], kwargs: Any) -> str | None:
        if operation.namespace in _COLLECTIVES:
            return "would talk to the other ranks again"
        if graph_task_id() != self._outer_pass:
            leaf = accumulating_leaf()
            if leaf is not None and memory_id(leaf) not in self._own:
                return "would add to the `.grad` of a tensor twice"
        if not self._own.issuperset(map(memory_id, written_by(operation, args, kwargs))):
            return f"would run {operation.name()} twice on a tensor that it did not save"
        return None
