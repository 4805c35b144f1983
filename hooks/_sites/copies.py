"""Noticing that a copy of the model trains, which `watch` and `steer` do not follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._base.modules import parameter_behind
from .._base.private import own_parameters
from .._graph.backward import BackwardPass
from .._graph.events import Event, FunctionalCopyCalled, ModuleCopied
from .._graph.protocols import Listener, PassListener
from .._graph.targets import Target
from .._intercept.process import TRACER
from .index import SiteIndex
from .steps import StepDetector, parameters_of

_PER_TASK = 3  # copies that trained while the model itself never did
_BRIEF = 10  # steps of a copy, with none of the model between


class CopyGuard(Listener):
    """Tells a handle of the copies of its model that train without it."""

    def __init__(
        self,
        owner: Listener,
        index: SiteIndex,
        concerns: Callable[[Target], bool],
        on_copy: Callable[[Target, bool], None],
    ) -> None:
        """`on_copy` gets a copied target that `concerns` the owner, and whether it is certain
        that such copies train in the model's place.
        """
        self._owner, self._index = owner, index
        self._concerns, self._on_copy = concerns, on_copy
        self._steps = StepDetector(TRACER.passes, tuple)
        self._has_copies = self._has_model_trained = False
        self._trained_copies = self._steps_alone = 0

    def open(self) -> None:
        """Starts to look out."""
        TRACER.attach(self)

    def close(self) -> None:
        """Takes its hooks off the copies."""
        self._steps.unhook()
        TRACER.detach(self)

    def is_active(self) -> bool:
        return False

    def on_event(self, event: Event) -> None:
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
        behind = parameter_behind(next(iter(own_parameters(copy).values())))
        if behind is None:
            return
        for target in self._index.paths:
            if any(behind is each for each in parameters_of(target).values()):
                if (concerned := self._concerned(target)) is not None:
                    self._on_copy(concerned, True)
                return

    def _concerned(self, target: Target) -> Target | None:
        """The target, or the nearest one around it, that matters to the owner."""
        return next(filter(self._concerns, (target, *self._index.ancestors(target))), None)

    def on_backward(self, backward: BackwardPass) -> PassListener | None:
        self.follows_passes = self._has_copies or not self._has_model_trained
        return _AfterPass(self, backward)

    def end_pass(self, backward: BackwardPass) -> None:
        """Reports copies that train with no handle, but for a brief one beside the model."""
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
        """Orders the modules of a copy, so that a site is the one to be named."""
        index, target = self._index, copy.original
        return not index.is_default(target), index.is_root(target), index.paths.get(target, "")

    def _has_handle(self, copy: "_Copy") -> bool:
        entry = TRACER.registry.entries.get(copy.key)
        return entry is not None and any(
            type(each) is type(self._owner) for each in entry.listeners
        )

    def on_error(self, error: Exception) -> None:
        self._owner.on_error(error)


class _Copy(Target):
    """One module of a deep copy. The tracer does not know it."""

    def __init__(self, original: Target, module: Any) -> None:
        super().__init__(id(module), module)
        self.original = original
        self.has_trained = False


class _AfterPass(PassListener):
    def __init__(self, guard: CopyGuard, backward: BackwardPass) -> None:
        self._guard, self._backward = guard, backward

    def finish(self) -> None:
        self._guard.end_pass(self._backward)
