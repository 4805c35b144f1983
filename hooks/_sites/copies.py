"""Notices when a copy of the model is trained, which `watch` and `steer` do not follow.

One short-lived copy beside a model that also trains is ignored. Otherwise the handle is told, so
that it can warn or raise.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._base.modules import parameter_behind
from .._base.private import own_parameters
from .._graph.backward import BackwardPass
from .._graph.events import FunctionalCopyCalled, ModuleCopied, TracerEvent
from .._graph.protocols import AfterPass, Listener, PassListener
from .._graph.targets import Target
from .._intercept.process import TRACER
from .index import SiteIndex
from .steps import StepDetector, parameters_of

_PER_TASK = 3  # after this many copies trained and the model never did, they train in its place
_BRIEF = 10  # a single copy may take this many steps alone before it is reported


class CopyGuard(Listener):
    """Hooks the parameters of each copy of one handle's model, to see whether they train."""

    def __init__(
        self,
        owner: Listener,
        index: SiteIndex,
        concerns: Callable[[Target], bool],
        on_copy: Callable[[Target, bool], None],
    ) -> None:
        """`concerns(target)` says whether the handle records or steers a target.

        `on_copy(target, is_certain)` is called when a copy of such a target trains. `is_certain`
        says that copies train in the model's place.
        """
        self._owner, self._index = owner, index
        self._concerns, self._on_copy = concerns, on_copy
        self._steps = StepDetector(tuple)
        self._has_copies = self._has_model_trained = False
        self._trained_copies = self._steps_alone = 0

    def open(self) -> None:
        """Starts to listen for copies."""
        TRACER.attach(self)

    def close(self) -> None:
        """Removes its hooks from the copies."""
        self._steps.unhook()
        TRACER.detach(self)

    def is_active(self) -> bool:
        return False

    def on_event(self, event: TracerEvent) -> None:
        if isinstance(event, ModuleCopied):
            entry = TRACER.registry.entries.get(id(event.source))
            if entry is not None and entry.target in self._index.paths:
                self._follow(entry.target, event.copy)
        elif isinstance(event, FunctionalCopyCalled) and torch.is_grad_enabled():
            self._find_original(event.module)

    def _follow(self, original: Target, copy: nn.Module) -> None:
        """Hooks the parameters of a deep copy, to learn whether it trains."""
        concerned = self._concerned(original)
        if concerned is None:
            return
        mark = _Copy(concerned, copy)
        for name, parameter in own_parameters(copy).items():
            is_shared = parameter is parameters_of(original).get(name)
            if type(parameter) is nn.Parameter and parameter.requires_grad and not is_shared:
                self._steps.hook(parameter, mark)
                self._has_copies = self.follows_passes = True

    def _find_original(self, copy: nn.Module) -> None:
        """Reports the module whose parameter a functional copy's weight was computed from."""
        behind = parameter_behind(next(iter(own_parameters(copy).values())))
        if behind is None:
            return
        for target in self._index.paths:
            if any(behind is each for each in parameters_of(target).values()):
                if (concerned := self._concerned(target)) is not None:
                    self._on_copy(concerned, True)
                return

    def _concerned(self, target: Target) -> Target | None:
        """The target, or the nearest module around it, that the handle records or steers."""
        return next(filter(self._concerns, (target, *self._index.ancestors(target))), None)

    def on_backward(self, backward: BackwardPass) -> PassListener | None:
        self.follows_passes = self._has_copies or not self._has_model_trained
        return AfterPass(self.end_pass, backward)

    def end_pass(self, backward: BackwardPass) -> None:
        """Reports the copies that trained in this pass and have no handle of their own."""
        if self._index.steps.trained_in(backward):
            self._has_model_trained, self._steps_alone = True, 0
        trained = self._steps.trained_in(backward)
        copies = [
            each for each in trained if isinstance(each, _Copy) and not self._has_handle(each)
        ]
        if not copies:
            return
        self._steps_alone += 1
        self._trained_copies += not any(copy.has_trained for copy in copies)
        for copy in copies:
            copy.has_trained = True
        is_brief = self._trained_copies == 1 and self._steps_alone < _BRIEF
        if not (is_brief and self._has_model_trained):
            is_per_task = self._trained_copies >= _PER_TASK and not self._has_model_trained
            original = min(copies, key=self._rank).original
            if original in self._index.paths:
                self._on_copy(original, is_per_task)

    def _rank(self, copy: "_Copy") -> tuple[bool, bool, str]:
        """A sort key for the modules of a copy, so that the message names a site if it can."""
        index, target = self._index, copy.original
        return not index.is_default(target), index.is_root(target), index.paths.get(target, "")

    def _has_handle(self, copy: "_Copy") -> bool:
        entry = TRACER.registry.entries.get(copy.key)
        return entry is not None and type(self._owner) in map(type, entry.listeners)

    def on_error(self, error: Exception) -> None:
        self._owner.on_error(error)


class _Copy(Target):
    """One module of a deep copy. It only labels our hooks, and is not registered."""

    def __init__(self, original: Target, module: Any) -> None:
        super().__init__(id(module), module)
        self.original = original
        self.has_trained = False
