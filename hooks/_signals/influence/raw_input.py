"""Gives a module an input that has a gradient, in place of raw data that has none.

Code that was written for raw data may do what autograd forbids, or keep what it computes. So while
the module runs, each operation on that data is made as forgiving as it was without a gradient.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from sidecar.terms.guards import own_errors

from ..._base.frames import user_frames
from ..._base.private import base_of, next_node_id, node_id, version
from ..._base.private_kernels import has_saved_tensor_hooks
from ..._base.private_nodes import (
    is_compiled,
    is_compiler_frame,
    tensor_leaves,
)
from ..._base.trees import Substitution, map_tensors


def may_give_gradient(module: nn.Module) -> bool:
    """False for frozen parts, which would begin to keep a graph, and for compiled ones."""
    trained = [parameter.requires_grad for parameter in module.parameters()]
    if not (trained and all(trained)):
        return False
    is_compiling = any(map(is_compiler_frame, user_frames()))
    return not (is_compiling or any(map(is_compiled, module.modules())))


class _Alias(torch.autograd.Function):
    """Shares a tensor's memory. Unlike a leaf, the result may be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, data: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return data()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class RawInput(TorchFunctionMode):
    """Active during one call. A tensor is *raw* if it needs a gradient only because of `alias`."""

    def __init__(self, data: Tensor) -> None:
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.alias: Tensor = _Alias.apply(anchor, data.detach)  # type: ignore[no-untyped-call]
        self._raw_nodes = {node_id(self.alias.grad_fn)}
        self.overwritten = _Overwritten()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        raw = [self._is_raw(each) for each in tensor_leaves((args, kwargs)) if each.requires_grad]
        if not any(raw):
            return function(*args, **kwargs)
        first_node = next_node_id()
        try:
            with self.overwritten.tolerated():
                result = function(*args, **kwargs)
        except own_errors(RuntimeError):  # `numpy()` and `out=`, for instance, refuse a gradient
            args, kwargs = map_tensors((args, kwargs), self._without_gradient)
            return function(*args, **kwargs)
        if all(raw):
            self._raw_nodes.update(range(first_node, next_node_id()))
            for tensor in tensor_leaves(result):
                if tensor.grad_fn is not None and tensor.grad_fn.name().endswith("NotImplemented"):
                    tensor.detach_()  # or the backward pass would raise there
        return result

    def release(self, module: nn.Module, output: Any) -> Any:
        """Takes the gradient off the raw tensors that outlive the call. Returns the new output."""
        for inner in module.modules():
            Substitution(self._let_go).apply(vars(inner))
        return map_tensors(output, self._without_gradient)

    def _is_raw(self, tensor: Tensor) -> bool:
        return tensor.grad_fn is not None and node_id(tensor.grad_fn) in self._raw_nodes

    def _without_gradient(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self._is_raw(tensor) else tensor

    def _let_go(self, tensor: Tensor) -> Tensor:
        """Like `_without_gradient`, but in place where torch allows: a buffer stays itself."""
        if self._is_raw(tensor) and base_of(tensor) is None:
            return tensor.detach_()
        return self._without_gradient(tensor)


class _Overwritten:
    """Notes that a tensor changed after it was saved, where autograd would raise."""

    happened = False

    def tolerated(self) -> AbstractContextManager[Any]:
        if has_saved_tensor_hooks():  # a checkpoint counts what is saved
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        return tensor.detach(), version(tensor)

    def _unpack(self, packed: tuple[Tensor, int]) -> Tensor:
        tensor, saved_version = packed
        self.happened |= version(tensor) != saved_version
        return tensor
