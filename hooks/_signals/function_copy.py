"""Runs the backward of a user's `autograd.Function` an extra time, on a copy of its `ctx`.

A backward expects to run once, so it may free or overwrite what it saved. Any torch operation that
would change something else is stopped before it runs. Nothing is ever undone: what the backward
does to global Python state happens twice.
"""

from collections.abc import Iterable
from enum import Enum
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import Node, graph_task_id, pytree
from .._base.private_nodes import (
    OperationMode,
    accumulating_leaf,
    memory_id,
    tensor_leaves,
    written_by,
)

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
_CONSTANTS = (
    *(NoneType, int, float, complex, str, bytes, slice, range, Enum, np.generic),
    *(type, FunctionType, BuiltinFunctionType, torch.dtype, torch.device, torch.Size),
)


class Refused(Exception):
    """A node turned out not to be safe to run twice. The message says why."""


def backward_on_copies(node: Node, grads: list[Tensor]) -> Any:
    """What the node's backward returns for `grads`, which it may change. Raises Refused."""
    guard = _SideEffectGuard(grads)
    context = _ContextCopy(node, guard)
    try:
        with guard:
            made = type(node).apply(context, *grads)
    except own_errors() as error:
        why = guard.stopped or f"fails when it runs on copies of what it saved ({error!r})"
        raise Refused(f"{node.name()} is on its way, and {why}") from error
    if guard.stopped:  # the backward caught our exception
        raise Refused(f"{node.name()} is on its way, and {guard.stopped}")
    return made


class _SideEffectGuard(OperationMode):
    """Lets a backward change only the tensors that it was given, and those that it makes."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writable = set(map(memory_id, given))
        self._outer_pass = graph_task_id()
        self.stopped: str | None = None
        """What the backward tried to do, if it was stopped."""

    def stop(self, reason: str) -> NoReturn:
        """Ends the backward."""
        self.stopped = reason
        raise Refused(reason)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._check(operation, args, kwargs)
        made = operation(*args, **kwargs)
        new = set(map(memory_id, tensor_leaves(made)))
        if operation is not torch.ops.aten.lift_fresh.default:  # the end of `torch.tensor(...)`
            new -= set(map(memory_id, tensor_leaves((args, kwargs))))
        self.writable |= new
        return made

    def _check(self, operation: Any, args: tuple[Any, ...], kwargs: Any) -> None:
        if operation.namespace in _COLLECTIVES:
            self.stop("would talk to the other ranks again")
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.stop(f"would draw random numbers twice, in {operation.name()}")
        if graph_task_id() != self._outer_pass:
            leaf = accumulating_leaf()
            if leaf is not None and memory_id(leaf) not in self.writable:
                self.stop("would add to the `.grad` of a tensor twice")
        if not self.writable.issuperset(map(memory_id, written_by(operation, args, kwargs))):
            self.stop(f"would run {operation.name()} twice on a tensor that it did not save")


class _ContextCopy(torch.autograd.function.FunctionCtx):
    """A `ctx` with copies of a node's tensors and arrays, and of the containers that hold them."""

    __slots__ = ("_copies", "_guard", "_node", "_withheld")

    def __init__(self, node: Node, guard: _SideEffectGuard) -> None:
        self._node, self._guard = node, guard
        self._copies: dict[int, Tensor] = {}
        self._withheld: set[str] = set()
        """The attributes that hold other objects, such as a module, which cannot be copied."""
        for name, value in {**vars(node), "saved_tensors": node.saved_tensors}.items():
            leaves = pytree.tree_leaves(value)
            if all(isinstance(leaf, (Tensor, np.ndarray, *_CONSTANTS)) for leaf in leaves):
                vars(self)[name] = pytree.tree_map(self._copy, value, is_leaf=_is_constant)
            else:
                self._withheld.add(name)

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.copy() if isinstance(value, np.ndarray) else value
        if id(value) not in self._copies:
            copy = value.detach().clone().requires_grad_(value.requires_grad)
            self._copies[id(value)] = copy
            self._guard.writable.add(memory_id(copy))
        return self._copies[id(value)]

    def __getattr__(self, name: str) -> Any:
        """What torch gives every `ctx`, such as `needs_input_grad`."""
        if name in self._withheld:
            self._guard.stop(f"uses ctx.{name}, an object that it might change twice")
        if not hasattr(type(self._node), name):
            raise AttributeError(name)
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        """Does nothing, as the real backward still needs them."""


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS)
