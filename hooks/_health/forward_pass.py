"""Forward hooks that find what the graph cannot show: detached states, and all-zero outputs."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidecar.terms.health import Measured

from .._base.private import is_plain, next_node_id
from .._base.trees import outputs_in
from .._graph.forward_hooks import AfterForward, BeforeForward, ForwardCall
from .._graph.targets import CustomModule, Target
from .._recording.recorder import Recorder
from .check import Check
from .windows import MOST_TIMESTEPS

_MOST_ITEMS = 16  # a longer list holds timesteps, and is no state


class Cut(NamedTuple):
    """The latest call of a module that was given the detached state of the call before."""

    first_node: int
    calls_before: int


class ForwardPass:
    """The hooks of one model, and what they have seen since the last backward pass."""

    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder
        self.has_custom_site = True  # until the first check shows otherwise
        """Whether to watch all custom modules for spiking neurons that never fire."""
        self._cuts: dict[Target, Cut] = {}
        self._last_outputs: dict[Target, tuple[int, list[weakref.ref[Any]]]] = {}
        """How many calls a module has had, and the storages that the last one returned."""
        self._fired: dict[tuple[Target, int], deque[Tensor]] = {}
        """By module and output: whether it was anything but zeros, at each call."""

    def hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        """Returns the forward hooks to run on a target's calls in the step of a check."""
        is_site = target.module is not None and bool(self._recorder.sites_of(target))
        hooks: tuple[BeforeForward, ...] = (self._look_for_cut,) * is_site
        is_users = not type(target.module).__module__.startswith("torch.nn.")
        if isinstance(target, CustomModule) and (is_site or (is_users and self.has_custom_site)):
            hooks += (lambda call: self._note_firing,)
        return hooks

    def _look_for_cut(self, call: ForwardCall) -> AfterForward:
        calls, storages = self._last_outputs.get(call.target, (0, []))
        for storage in _storages([*call.args, *call.kwargs.values()], requires_grad=False):
            if storage in storages:
                self._cuts[call.target] = Cut(next_node_id(), calls)
        return self._note_outputs

    def _note_outputs(self, call: ForwardCall, output: Any) -> None:
        calls, _ = self._last_outputs.get(call.target, (0, []))
        self._last_outputs[call.target] = calls + 1, _storages([output], requires_grad=True)

    def _note_firing(self, call: ForwardCall, output: Any) -> None:
        for number, (_, x) in enumerate(outputs_in(output)):
            # A single number may be a penalty that is turned off.
            if x.requires_grad and is_plain(x) and x.numel() > 1:
                flags = self._fired.setdefault((call.target, number), deque(maxlen=MOST_TIMESTEPS))
                flags.append(x.detach().any())

    def end(self, check: Check) -> dict[Target, Cut]:
        """Reports the modules with an all-zero output as `silent`, returns the cuts, and resets.

        Silent modules are numbered from 1 in the order in which they first returned.
        """
        cuts, fired, paths = self._cuts, self._fired, self._recorder.index.paths
        self._cuts, self._last_outputs, self._fired = {}, {}, {}
        by_path: dict[str, list[deque[Tensor]]] = {}
        for (target, _), flags in fired.items() if check.is_measuring else ():
            assert isinstance(target, CustomModule)
            if target in paths and (self._recorder.sites_of(target) or target.look_for_state()):
                by_path.setdefault(paths[target], []).append(flags)
        for order, (path, outputs) in enumerate(by_path.items(), 1):
            check.guarded([path], _report_silence, check, path, order, outputs)
        return cuts


def _storages(values: list[Any], requires_grad: bool) -> list[weakref.ref[Any]]:
    """Weak references to the storages of the tensors in `values`. Runs at every timestep."""
    found = []
    for value in values:
        if type(value) is Tensor:
            if value.requires_grad is requires_grad and value.layout is torch.strided:
                found.append(weakref.ref(value.untyped_storage()))
        elif isinstance(value, tuple) or (type(value) is list and len(value) <= _MOST_ITEMS):
            values += value
    return found


def _report_silence(check: Check, path: str, order: int, outputs: list[deque[Tensor]]) -> None:
    all_fire = torch.stack([torch.stack(list(each)).any() for each in outputs]).all()
    check.report([path], Measured.SILENT, ~all_fire * order)
