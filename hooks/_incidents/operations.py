"""Follows NaNs and infinities from operation to operation, to find the one that began each.

It only reads what torch's functions return and what autograd's nodes send, so no result changes.
It waits for the device at every operation.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from sidecar.terms.causes import Operation

from .._base.devices import capturing
from .._base.frames import user_frames
from .._base.private import (
    LEAF,
    Node,
    eager,
    hidden_from_modes,
    is_plain,
    next_node_id,
    node_id,
    transforming,
    without_function_modes,
)
from .._base.private_nodes import tensor_leaves
from .._graph.backward import Graph
from .._signals.side_backward import Grads, Listen

_NOT_OPERATIONS = ("__get__", "__set__", "backward", "grad")


class Given(Enum):
    """A non-finite value that no traced operation computed."""

    IN_DATA = auto()
    ON_PURPOSE = auto()
    """An infinity that was asked for, as in a mask."""


Source: TypeAlias = Operation | Given | None
"""Where a tensor's non-finite values came from. None if it has none."""


class OperationTracer(TorchFunctionMode):
    """Sees every torch function that this thread calls, while `is_on()`."""

    def __init__(self, is_on: Callable[[], bool]) -> None:
        self._is_on = is_on
        self._sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
        """By storage, so that views share it."""
        self._nodes: dict[int, tuple[Operation, Source]] = {}
        """By node id: the operation that made the node, and what was not finite in it."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs or {})
        return self._call(function, args, kwargs or {})

    @eager
    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "operation")
        if name in _NOT_OPERATIONS or not self._is_on() or transforming() or capturing():
            return function(*args, **kwargs)
        inputs = tensor_leaves((args, {k: v for k, v in kwargs.items() if k != "out"}))
        is_in_place = kwargs.get("inplace") or name == "__setitem__"
        is_in_place = is_in_place or (name.endswith("_") and not name.endswith("__"))
        before = self.source_of(inputs) if is_in_place else None
        first_node = next_node_id()
        result = function(*args, **kwargs)
        outputs = tensor_leaves(args[:1] if is_in_place else result)
        made = range(first_node, next_node_id())
        if not (outputs or made):
            return result
        operation = _at_users_line(name.strip("_"))
        if not is_in_place:
            before = self.source_of(inputs if made or self.source_of(outputs) else ())
            with without_function_modes():
                given = {each.untyped_storage() for each in inputs if is_plain(each)}
                outputs = [x for x in outputs if is_plain(x) and x.untyped_storage() not in given]
        is_asked_for = not inputs or any(
            isinstance(each, float) and not math.isfinite(each)
            for each in (*args, *kwargs.values())
        )
        after = None
        for output in outputs if "empty" not in name else ():
            after = hidden_from_modes(self._mark, output, operation, before, is_asked_for) or after
        self._nodes.update(dict.fromkeys(made, (operation, after or before)))
        # The node of a custom Function is made just before the operations of its `forward`.
        self._nodes.setdefault(first_node - 1, (replace(operation, name=""), after or before))
        return result

    def _mark(
        self, output: Tensor, operation: Operation, given: Source, is_asked_for: bool
    ) -> Source:
        """Works out and notes where the non-finite values of an output came from."""
        with without_function_modes():
            if _is_finite(output):
                return None
            has_nan = bool(output.isnan().any())
            source: Source = given
            if given in (None, Given.ON_PURPOSE):
                source = operation
                if is_asked_for or given is not None:
                    source = Given.ON_PURPOSE
                if has_nan and source is Given.ON_PURPOSE:
                    source = Given.IN_DATA if given is None else operation
            self._sources[output.untyped_storage()] = source
            return source

    def source_of(self, tensors: Iterable[Tensor]) -> Source:
        """Where the non-finite values of some tensors came from. An accident outranks a mask."""
        with without_function_modes():
            sources = [hidden_from_modes(self._source, each) for each in tensors]
        accidents = [each for each in sources if each not in (None, Given.ON_PURPOSE)]
        return next(iter(accidents), Given.ON_PURPOSE if any(sources) else None)

    def _source(self, tensor: Tensor) -> Source:
        if _is_finite(tensor):
            return None
        if (source := self._sources.get(tensor.untyped_storage())) is not None:
            return source
        is_mask = not tensor.is_complex() and bool(tensor.detach().max() < math.inf)
        return Given.ON_PURPOSE if is_mask else Given.IN_DATA

    def follow_backward(
        self, graph: Graph, listen: Listen, found: Callable[[Source], None]
    ) -> None:
        """Calls `found` whenever a gradient that is not finite is about to reach a leaf."""
        sources: dict[Node, Source] = {}

        def after(node: Node, sent: Grads, received: Grads) -> None:
            with without_function_modes():
                pairs = zip(node.next_functions, sent, strict=False)
                bad = [edge[0] for edge, grad in pairs if edge[0] and not _is_finite(grad)]
                if not bad:
                    return
                source = sources.get(node)
                if source is None and not all(map(_is_finite, received)):
                    source = Given.IN_DATA
            source = source or self._blame(node)
            for receiver in bad:
                if node_id(receiver) == LEAF:
                    found(source)
                sources.setdefault(receiver, source)

        for node in graph.nodes:
            listen(node.register_hook, partial(after, node))

    def _blame(self, node: Node) -> Source:
        """The source of a NaN that a node made from finite gradients: it, or what it saved."""
        operation, saved = self._nodes.get(node_id(node), (Operation("", None, None), None))
        if saved not in (None, Given.ON_PURPOSE):
            return saved
        return replace(operation, name=operation.name or node.name(), phase="backward")

    def forget_nodes(self) -> None:
        """Called when a backward pass has freed its graph."""
        self._nodes.clear()


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None or not is_plain(tensor):
        return True
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    return bool(tensor.detach().isfinite().all())


def _at_users_line(name: str) -> Operation:
    for frame in user_frames():
        if str(frame.f_globals.get("__name__")).partition(".")[0] != "torch":
            return Operation(name, os.path.abspath(frame.f_code.co_filename), frame.f_lineno)
    return Operation(name, None, None)
