"""A graph of placeholder nodes for the first pass of a reentrant checkpoint.

That pass runs under `no_grad`, so it builds no graph by which calls could be chained. And backward
recomputes the checkpoints last first, too late to number their calls. So the first pass gets a
graph of empty nodes, which record only what depends on what.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._base.private import base_of, eager_shell, use_up_node_id, without_function_modes
from .._base.trees import tensors_in
from .nodes import Edge, resolve


class _PlaceholderNode:
    """Has the few attributes of an autograd node that chaining calls needs."""

    __slots__ = ("_id", "metadata", "next_functions")

    def __init__(self, node_id: int, edges: list[Edge]) -> None:
        self._id, self.next_functions = node_id, edges
        self.metadata: dict[Any, Any] = {}

    def _sequence_nr(self) -> int:
        return self._id

    def name(self) -> str:
        return "StandIn"


def is_placeholder(node: object) -> bool:
    """Whether a node is a placeholder, whose name says nothing of its operation."""
    return type(node) is _PlaceholderNode


class PlaceholderGraph(TorchFunctionMode):
    """While active, adds a placeholder node for each operation that would have made a real one."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_enabled = True
        """Whether gradients will be on at this point of the recomputation."""
        self._edges: Any = WeakIdKeyDictionary()
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)

    def wants_grad(self) -> bool:
        """Whether an operation made now will be part of the recomputed graph."""
        return self.grad_enabled and not torch.is_inference_mode_enabled()

    def add(self, made: list[Tensor], given: list[Tensor]) -> None:
        """Adds a node that makes the tensors `made` from the tensors `given`."""
        edges = [edge for tensor in given if (edge := self.edge(tensor)) is not None]
        node = _PlaceholderNode(use_up_node_id(self._leaf), edges)
        for output, tensor in enumerate(made):
            if tensor.is_floating_point() or tensor.is_complex():
                self._edges[tensor] = (node, output)

    def edge(self, tensor: Tensor) -> Edge | None:
        """Where a tensor would be in the graph. None if it would need no gradient."""
        if tensor in self._edges:
            return self._edges[tensor]  # type: ignore[no-any-return]
        with without_function_modes():
            if tensor.grad_fn is not None:
                return resolve(tensor.grad_fn, tensor.output_nr)
            if tensor.requires_grad:
                return _PlaceholderNode(-1, []), 0
        return None

    def forget_tensors(self) -> None:
        """Drops the map from tensors to nodes. The checkpoint's node keeps the graph."""
        self._edges.clear()

    @eager_shell
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self.wants_grad():
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Adds the placeholder for one operation, unless its result would need no gradient."""
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `.data`
            name = getattr(func.__self__, "__name__", "")
        if name in ("detach", "data") or name.endswith("_like") or name.startswith("new_"):
            return
        if name == "__setitem__":
            result = args[0]
        made = [tensor for _, tensor in tensors_in(result)]
        if not made:
            return
        given = [tensor for _, tensor in tensors_in((args, kwargs))]
        if any(made[0] is tensor for tensor in given):
            if len(given) == 1:
                return  # changed in place, or returned as it was: it depends on nothing new
            base = base_of(made[0])
            if base is not None:
                made.append(base)
        if any(self.edge(tensor) is not None for tensor in given):
            self.add(made, given)
