"""Tells a cell that is not handed its state from a readout or an encoder, by its arguments.

In the graph they look the same: many calls, none of which leads to another.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import readable
from .._base.signatures import signature_of
from .._base.trees import tensors_in
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.targets import Builtin, CustomModule, Target

FEWEST_CALLS = 4
_MOST_CALLS = 8
_SEQUENCE_AXES = 3
_STATE = re.compile(
    r"((prev|previous|last|old|init|initial|cur|rnn|lstm|gru|cell|recurrent)_?)?"
    r"(h|hx|hc|hid|hidden|state|carry|mem|memory|prev)s?(_?(0|t|tm1|in|prev|cur|states?))?",
    re.IGNORECASE,
)
_CELL = re.compile(r"RNN|LSTM|GRU|Cell")

Given = Literal["nothing", "zeros", "the same", "detached"]


class Mistake(NamedTuple):
    """What most calls were given in place of the state."""

    argument: str
    given: Given
    calls: int = 0


def may_take_state(target: Target) -> bool:
    """Whether a module has weights, and takes something after its input."""
    if isinstance(target, Builtin):
        return True
    if not (isinstance(target, CustomModule) and target.has_state):
        return False
    return len(_parameters(target)) > 1


def _parameters(target: Target) -> dict[str, Any]:
    """The named arguments of a module's `forward`, with their defaults."""
    try:
        _, *parameters = signature_of(type(target.module).forward).parameters.values()
    except (AttributeError, TypeError, ValueError):  # scripted, or written in C
        return {}
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return {each.name: each.default for each in named}


class StateArguments:
    """Looks at the first few calls of one module before a pass."""

    def __init__(self, target: Target) -> None:
        self._is_builtin = isinstance(target, Builtin)
        self._class_name = type(target.module).__name__
        self._is_named_as_cell = self._is_builtin or bool(_CELL.search(self._class_name))
        self._defaults = _parameters(target)
        first, *later = self._defaults or ("",)
        self._states = [name for name in later if _STATE.fullmatch(name)]
        if not self._states and self._is_named_as_cell:
            self._states = [first] if _STATE.fullmatch(first) else later[-1:]
        self._looked_at = list(dict.fromkeys([*self._states, *later]))
        self._calls = 0
        self._mistakes: Counter[Mistake] = Counter()
        self._last_outputs: list[Tensor] = []
        self._last_given: dict[str, list[Tensor]] = {}

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """The module's `BeforeForward` hook."""
        return self._after_call

    def _after_call(self, call: ForwardCall, output: Any) -> None:
        args, kwargs = call.args, call.kwargs
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return
        try:
            values = self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
            given = {name: _detached(values[name]) for name in self._looked_at}
            # The first call rightly has no state.
            if self._calls > 1 and not self._may_run_through_time(values, output):
                for name, tensors in given.items():
                    if (what := self._classify(name, values[name], tensors)) is not None:
                        self._mistakes[Mistake(name, what)] += 1
            self._last_given = given
            self._last_outputs = _detached(output, lambda tensor: tensor.requires_grad)
        except own_errors():  # an argument that cannot be looked into is no evidence
            self._mistakes.clear()

    def _may_run_through_time(self, values: dict[str, Any], output: Any) -> bool:
        """Whether a call may be a whole sequence, which rightly starts with no state."""
        if self._is_builtin or "Cell" in self._class_name:
            return False
        others = [value for name, value in values.items() if name not in self._states]
        inputs = [tensor for _, tensor in tensors_in(others)]
        if not inputs:
            return False
        axes = inputs[0].dim()
        if not inputs[0].is_floating_point():  # tokens, which get an axis of features
            axes += 1
        # One that loses an axis had time on it. Three axes are a graph's, if its edges come too.
        loses_axis = any(tensor.dim() < axes for tensor in _detached(output))
        return loses_axis or (axes == _SEQUENCE_AXES and len(inputs) == 1)

    def _classify(self, name: str, value: Any, tensors: list[Tensor]) -> Given | None:
        """What is wrong with one argument, if it should have been the last call's state."""
        constants = _detached(value, lambda tensor: not tensor.requires_grad)
        if any(_is_copy(x, output) for x in constants for output in self._last_outputs):
            return "detached"
        if name not in self._states:
            return None
        if value is None:
            return "nothing"
        shapes = {output.shape for output in self._last_outputs}
        if not tensors or any(tensor.shape not in shapes for tensor in tensors):
            return None
        if all(readable(tensor) and not tensor.any() for tensor in tensors):
            return "zeros"
        pairs = zip(tensors, self._last_given[name], strict=False)
        is_same = self._last_given[name] and all(a.data_ptr() == b.data_ptr() for a, b in pairs)
        if is_same and self._is_named_as_cell:  # a model of dynamics may try actions from one state
            return "the same"
        if self._is_builtin and len(constants) == len(tensors):
            return "detached"
        return None

    def take_mistake(self) -> Mistake | None:
        """What all calls since the last pass had wrong, if anything. Forgets those calls."""
        calls, mistakes = self._calls, self._mistakes
        self._calls, self._mistakes = 0, Counter()
        self._last_outputs, self._last_given = [], {}
        if calls < FEWEST_CALLS:
            return None
        for mistake, count in mistakes.items():
            if count == min(calls, _MOST_CALLS) - 1:
                return mistake._replace(calls=calls)
        return None


def _detached(value: Any, keep: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """The dense floating-point tensors in a value, without their graphs."""
    return [
        tensor.detach()
        for _, tensor in tensors_in(value)
        if tensor.is_floating_point() and tensor.layout is torch.strided and keep(tensor)
    ]


def _is_copy(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors share their memory or, where reading is free, values that are not 0."""
    if a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() != 0:
        return True
    return readable(a) and readable(b) and torch.equal(a, b) and bool(a.any())
