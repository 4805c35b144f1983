"""Reentrant checkpoints.

Their forward pass builds no graph, and their calls are recomputed last segment first. For each call
to get the timestep that it would have had, the forward pass gets a graph of stand-ins that hold no
tensors. The recomputed calls then take the places of the original ones, in order.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._base.private import Node, base_of, eager_shell, number
from .._base.trees import tensors_in
from .graph import Edge, through
from .sequences import Place, Spans
from .tracks import Plan, Track

_TICK = 2.0**-20  # stand-ins are numbered between the checkpoint's node and the next real one


class _StandIn:
    __slots__ = ("_number", "metadata", "next_functions")

    def __init__(self, at: float, edges: list[Edge]) -> None:
        self._number, self.next_functions = at, edges
        self.metadata: dict[Any, Any] = {}

    def _sequence_nr(self) -> float:
        return self._number

    def name(self) -> str:
        return "StandIn"


class Segment(TorchFunctionMode):
    """The original forward pass of one checkpoint."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.now = number(node) + _TICK
        self.calls: list[tuple[Track, Plan, Place | None]] = []
        self._edges: Any = WeakIdKeyDictionary()
        self._no_grad = -1  # the checkpoint's own does not count

    @property
    def wants_grad(self) -> bool:
        """Whether gradients will be on at this point of the recomputation."""
        return self._no_grad <= 0 and not torch.is_inference_mode_enabled()

    @contextmanager
    def counting_no_grad(self) -> Iterator[None]:
        """Gradients are off already, so the user's own `no_grad` leaves no other trace."""
        enter, leave, ours = torch.no_grad.__enter__, torch.no_grad.__exit__, threading.get_ident()

        def counting(method: Any, change: int) -> Any:
            def counted(*args: Any) -> Any:
                self._no_grad += change * (threading.get_ident() == ours)
                return method(*args)

            return counted

        torch.no_grad.__enter__ = counting(enter, 1)  # type: ignore[method-assign]
        torch.no_grad.__exit__ = counting(leave, -1)  # type: ignore[method-assign]
        try:
            yield
        finally:
            torch.no_grad.__enter__, torch.no_grad.__exit__ = enter, leave  # type: ignore[method-assign]

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._no_grad -= 1
        try:
            yield
        finally:
            self._no_grad += 1

    def tie(self, made: list[Tensor], given: list[Tensor]) -> None:
        """Notes that tensors depend on others, and will need a gradient."""
        edges = [edge for tensor in given if (edge := self.edge(tensor)) is not None]
        node = _StandIn(self.now, edges)
        self.now += _TICK
        for output, tensor in enumerate(made):
            if tensor.is_floating_point() or tensor.is_complex():
                self._edges[tensor] = (node, output)

    def edge(self, tensor: Tensor) -> Edge | None:
        """Where a tensor would be in the graph. None if it would need no gradient."""
        if tensor in self._edges:
            return self._edges[tensor]  # type: ignore[no-any-return]
        with torch._C.DisableTorchFunction():
            if tensor.grad_fn is not None:
                return through(tensor.grad_fn, tensor.output_nr)
            return (_StandIn(-1, []), 0) if tensor.requires_grad else None

    @eager_shell
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and self.wants_grad:
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in ("detach", "data") or name.endswith("_like") or name.startswith("new_"):
            return
        made = [tensor for _, tensor in tensors_in(args[0] if name == "__setitem__" else result)]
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
            self.tie(made, given)

    def close(self) -> None:
        self._edges.clear()


class Recomputation:
    """One checkpoint's calls, being made again with a graph."""

    def __init__(self, segment: Segment | None, node: Node) -> None:
        self.number = number(node)
        self.waiting: dict[Track, deque[tuple[Plan, Place | None]]] = defaultdict(deque)
        self.spans: dict[Track, Spans] = defaultdict(Spans)
        for track, plan, place in segment.calls if segment is not None else ():
            self.waiting[track].append((plan, place))
