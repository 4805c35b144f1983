"""Keeps the first few inputs of a model's modules, for the first learning check.

The check uses them to look for leaked targets, mixed samples, and a state that is detached at every
timestep. Calls after that check are not observed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sidecar.terms.guards import own_errors

from .._base.private import is_plain
from .._base.trees import tensors_in
from .._graph.forward_hooks import AfterForward, BeforeForward, ForwardCall
from .._graph.targets import Builtin, Fused, Target
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .baseline import Array
from .loss_graph import name_of
from .mixing import find_reshaped_input

_KEPT = 4  # calls of a module
_MOST_LAYERS = 3
_NARROWEST_STATE = 4


class _Calls:
    """Keeps the first tensor of each of a module's first few calls."""

    def __init__(self, most_axes: int) -> None:
        self._most_axes = most_axes
        self.inputs: list[Tensor] = []
        self.reshape: str | None = None
        self.constant_ends = {0, -1}
        """Which ends of the input (0, -1) need no gradient. It may be `cat([data, state])`."""

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """Skips calls under activation checkpointing, as keeping their inputs costs memory."""
        return None if call.in_checkpoint or len(self.inputs) == _KEPT else self._after_call

    def _after_call(self, call: ForwardCall, output: Any) -> None:
        try:
            x = next((x for _, x in tensors_in([*call.args, *call.kwargs.values()])), None)
        except own_errors():  # skip arguments that cannot be inspected
            return
        if x is None or not is_plain(x) or x.dim() > self._most_axes:
            return
        self.inputs.append(x.detach())
        self.reshape = find_reshaped_input(x)
        if (node := x.grad_fn) is not None:
            ends = self.constant_ends if name_of(node) == "Cat" else ()
            self.constant_ends = {end for end in ends if node.next_functions[end][0] is None}


class FirstInputs:
    """Observes a model itself, its built-in recurrent layers and its linear layers."""

    def __init__(self, index: SiteIndex) -> None:
        self._index = index
        self._calls: dict[Target, _Calls] = {}

    def hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        """Returns the forward hooks to run on a target's calls."""
        is_linear = isinstance(target.module, nn.Linear)
        is_whole = target.module is not None and self._index.is_root(target)
        if not (is_linear or is_whole or isinstance(target, Fused)):
            return ()
        calls = self._calls.setdefault(target, _Calls(most_axes=2 if is_linear else 5))
        return (calls.before_call,)

    def _layers(self) -> dict[Target, _Calls]:
        return {
            t: calls for t, calls in self._calls.items() if isinstance(t, Fused) and calls.inputs
        }

    def is_batch(self) -> bool:
        """Whether the input has several samples and several timesteps."""
        whole = {t: calls for t, calls in self._calls.items() if self._index.is_root(t)}
        inputs = [x for calls in (self._layers() or whole).values() for x in calls.inputs]
        return bool(inputs) and all(
            x.dim() >= 2 + x.is_floating_point() and min(x.shape[:2]) > 1 for x in inputs
        )

    def reshape(self) -> str | None:
        """Describes a reshape of a recurrent layer's input that should be a transpose, if any."""
        return next((calls.reshape for calls in self._layers().values() if calls.reshape), None)

    def sequence(self) -> Tensor | None:
        """The recurrent layer's input, time first, if exactly one such layer ran, and only once.

        This leaves out an autoencoder with two layers, whose targets rightly equal its input.
        """
        targets = (entry.target for entry in TRACER.registry.entries.values())
        ran = [t for t in targets if isinstance(t, Builtin) and t.last_called >= self._index.since]
        calls = self._layers().get(ran[0]) if len(ran) == 1 else None
        if calls is None or len(calls.inputs) != 1 or not self.is_batch() or ran[0].has_died:
            return None
        return calls.inputs[0].transpose(0, 1) if ran[0].module.batch_first else calls.inputs[0]

    def possible_states(self) -> dict[str, list[Tensor]]:
        """By module path, the slices of a linear layer's inputs that may be a detached state.

        Empty if the model has any known recurrence. A slice is as wide as the layer's output
        divided by 1 to 4, since the layer may compute up to four gates.
        """
        paths = self._index.paths
        if any(self._index.is_default(target) or target.history.longest > 1 for target in paths):
            return {}
        parts = {
            paths[t]: list(_end_blocks(t, calls)) for t, calls in self._calls.items() if t in paths
        }
        return dict([pair for pair in parts.items() if pair[1]][:_MOST_LAYERS])


def _end_blocks(target: Target, calls: _Calls) -> Iterator[Tensor]:
    shapes = {x.shape for x in calls.inputs}
    if not isinstance(target.module, nn.Linear) or len(calls.inputs) < _KEPT or len(shapes) > 1:
        return
    inputs, outputs = torch.stack(calls.inputs), target.module.out_features
    for width in (outputs // gates for gates in range(1, 5) if outputs % gates == 0):
        if _NARROWEST_STATE <= width <= inputs.shape[-1]:
            for end in calls.constant_ends:
                yield inputs[..., -width:] if end else inputs[..., :width]


def is_state(block: Array) -> bool:
    """Whether a slice, `[calls, ..., width]`, acts like a state: zero at first, then changing."""
    return not block[0].any() and bool((block[1:] != block[:-1]).mean() > 0.4)
