"""Follows the calls of compiled functions, to tell which are timesteps of a loop in Python."""

import weakref
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base.private import node_id, version
from . import join


class GraphCall(NamedTuple):
    """A call of a graph since the last backward pass."""

    first_node: int
    is_copied: bool


class GraphCalls:
    """What all graphs share. One function has several: its first call may get no state."""

    def __init__(self) -> None:
        self._pass = -1
        self._latest: dict[tuple[int, int], GraphCall] = {}
        self._weights: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self.timesteps: weakref.WeakSet[CodeType] = weakref.WeakSet()
        """The functions that have been seen to be one timestep of a loop."""

    def before(self, step: int, code: CodeType, args: Any) -> GraphCall | None:
        """This step's last call of a function on these weights, if this one may continue it."""
        if step != self._pass:
            self._pass, self._latest, self._weights = step, {}, weakref.WeakValueDictionary()
        nodes = [each.grad_fn for each in args if isinstance(each, Tensor)]
        newest = max(map(node_id, filter(None, nodes)), default=-1)
        calls = filter(None, map(self._latest.get, _keys(code, args)))
        return next((call for call in calls if call.first_node <= newest), None)

    def note(self, code: CodeType, args: Any, call: GraphCall) -> None:
        """Notes a call that is about to be made."""
        self._latest |= dict.fromkeys(_keys(code, args), call)

    def copy_input(self, tensor: Tensor) -> Tensor:
        """The timesteps of a loop share one copy of each parameter."""
        if not isinstance(tensor, nn.Parameter):
            return join.copy_input(tensor) if tensor.requires_grad else tensor.clone()
        key = id(tensor), version(tensor), tensor.requires_grad
        if (copy := self._weights.get(key)) is None:
            copy = join.copy_input(tensor) if tensor.requires_grad else tensor.detach().clone()
            self._weights[key] = copy
        return copy


def _keys(code: CodeType, args: Any) -> list[tuple[int, int]]:
    weights = [id(each) for each in args if isinstance(each, nn.Parameter)]
    return [(id(code), weight) for weight in weights or [0]]


CALLS = GraphCalls()
