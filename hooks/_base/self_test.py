"""A quick test of the private APIs, for a release of torch on which the suite has not run.

It never starts autograd's engine, whose threads would break a later fork, and it leaves the
random state as it was.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from sidecar.terms.guards import own_errors

from . import private, private_compiler
from .versions import UnsupportedTorch, is_tested


def require_supported_torch() -> None:
    """Raises UnsupportedTorch if an untested release fails the self-test."""
    if not is_tested() and (change := first_failure()) is not None:
        raise UnsupportedTorch(change)


@functools.cache
def first_failure() -> str | None:
    """Names the first thing that does not work as it did in the tested releases."""
    random_state = torch.get_rng_state()
    try:
        for subject, check in _CHECKS.items():
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    holds = check(torch.ones(1, 2, **_PLAIN).requires_grad_())
            except own_errors() as error:
                return f"{subject}: {type(error).__name__}: {' '.join(str(error).split())[:120]}"
            if not holds:
                return f"{subject} changed"
    finally:
        torch.set_rng_state(random_state)
    return None


def compiler_failure() -> str | None:
    """Names what Dynamo lacks. It is asked apart, once the script itself has imported Dynamo."""
    name = private_compiler.missing_name()
    return name and f"{name} is gone"


class _Frame:
    """A fake checkpoint frame, of which every attribute is None."""

    def __getattr__(self, name: str) -> None:
        return None


class _Reached(Exception):
    """Raised by `_stopping_at` in place of running the function."""


@contextlib.contextmanager
def _stopping_at(owner: Any, name: str) -> Iterator[list[Any]]:
    """Aborts the block when it calls `owner.name`. The list gets that call's arguments."""
    original, thread = getattr(owner, name), threading.get_ident()
    arguments: list[Any] = []

    def stop(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        arguments.extend(args)
        raise _Reached

    with mock.patch.object(owner, name, stop), contextlib.suppress(_Reached):
        yield arguments


def _nodes_are_numbered(x: Tensor) -> bool:
    before = private.next_node_id()
    node: private.Node = x.sin().grad_fn
    (like,) = private.gradient_metadata(node)
    return (
        private.node_id(node) == before == private.next_node_id() - 1
        and private.node_id(node.next_functions[0][0]) == private.LEAF
        and (tuple(like.shape), like.dtype) == (x.shape, x.dtype)
    )


def _engine_has_one_entry(x: Tensor) -> bool:
    loss = x.sum()
    with _stopping_at(*private.ENGINE) as backward:
        loss.backward(retain_graph=True)
    with _stopping_at(*private.ENGINE) as grad:
        torch.autograd.grad(loss, x, create_graph=True)
    found = [(a[0][0] is loss, a[2], a[3], len(a[4] or ())) for a in (backward, grad) if a]
    return found == [(True, True, False, 0), (True, True, True, 1)] and not private.in_backward()


def _modules_call_their_kernels(x: Tensor) -> bool:
    for name, kind in (("lstm", nn.LSTM), ("gru", nn.GRU), ("rnn_tanh", nn.RNN)):
        module = kind(2, 1, num_layers=2, batch_first=True, **_PLAIN)
        with _stopping_at(private.KERNELS, name) as given:
            module.forward(x[None])
        # After the input and the state: the weights, has_bias, depth, dropout, training,
        # bidirectional and batch_first.
        if given[3:] != [True, 2, 0.0, True, False, True]:
            return False
        if list(map(id, given[2])) != list(map(id, module.parameters())):
            return False
    return True


def _cells_call_their_kernels(x: Tensor) -> bool:
    for name, kind in (("lstm", nn.LSTMCell), ("gru", nn.GRUCell), ("rnn_tanh", nn.RNNCell)):
        cell = kind(2, 1, **_PLAIN)
        with _stopping_at(private.KERNELS, f"{name}_cell") as given:
            cell.forward(x)
        if list(map(id, given[2:])) != list(map(id, cell.parameters())):
            return False
    return True


def _tensors_show_their_state(x: Tensor) -> bool:
    y, handle = x * 1, x.register_hook(lambda grad: None)
    view = y[0].mul_(2)
    return (
        private.base_of(view) is y
        and private.version(y) == 1
        and list(private.revive_hooks(x)) == [handle.id]
        and private.identity(x) != private.identity(y)
    )


def _modules_show_their_parts(x: Tensor) -> bool:
    linear = nn.Linear(1, 1, **_PLAIN)
    has_parameters = list(private.own_parameters(linear)) == ["weight", "bias"]
    return has_parameters and list(private.children(nn.Sequential(linear, linear))) == ["0", "1"]


def _guards_work(x: Tensor) -> bool:
    with private.without_autocast(), private.without_function_modes(), private.untracked():
        doubled = x * 2
        with private.tracked():
            tripled = x * 3
    return tripled.requires_grad and not doubled.requires_grad and not private.transforming()


def _checkpoints_show_their_frame(x: Tensor) -> bool:
    frame = _Frame()
    with private.checkpoint_hooks(frame):
        found, is_recomputing = private.checkpoint_frame()
    return found is frame and not is_recomputing and callable(getattr(*private.SCRIPTER))


_PLAIN: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}
_CHECKS: dict[str, Callable[[Tensor], bool]] = {
    "the numbering of autograd's nodes": _nodes_are_numbered,
    "the entry to autograd's engine": _engine_has_one_entry,
    "the kernels of nn.LSTM, GRU and RNN": _modules_call_their_kernels,
    "the kernels of the cells": _cells_call_their_kernels,
    "the versions, views and hooks of tensors": _tensors_show_their_state,
    "the parameters and children of modules": _modules_show_their_parts,
    "the guards against autograd and autocast": _guards_work,
    "the frames of checkpoints": _checkpoints_show_their_frame,
}
