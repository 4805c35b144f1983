"""Deciding whether a module that is called for the first time is a new model, or a known one."""

import weakref
from typing import NamedTuple

import torch
from torch import nn

from .._base.modules import parameter_behind
from .._base.private import own_parameters
from .._graph.events import ModuleCopied, TracerEvent, WeightsLoaded
from .._intercept.process import TRACER
from .model import CopyGroup, Model
from .modules import (
    ByModule,
    ModelSignature,
    is_functional,
    live_modules,
    optimized_parameters,
    parameter_holders,
    weights,
)


class CopyInfo(NamedTuple):
    """A module's `CopyGroup` (an original and its copies), and whether it is one of the copies."""

    group: CopyGroup
    is_copy: bool = False
    is_late: bool = False
    """It was copied after the group's training had begun."""


class CopyClassifier:
    """Groups the modules made by `copy.deepcopy(a)` or `b.load_state_dict(a.state_dict())`.

    A short-lived copy, such as MAML makes for each task, is recorded as its original's model.
    Copies that train side by side, as in an ensemble, are recorded as separate models. The guess
    may be wrong: `Model` splits off a copy that keeps training.
    """

    def __init__(self) -> None:
        self._infos: ByModule[CopyInfo] = ByModule()

    def on_event(self, event: TracerEvent) -> None:
        """Notes a new copy."""
        if isinstance(event, ModuleCopied):
            self._note_copy(event.source, event.copy)
        elif isinstance(event, WeightsLoaded):
            # Reloading a known model, such as an RL target network, does not make it a new copy.
            info = self._infos.get(event.copy)
            if not (info and info.group.models):
                self._note_copy(event.source, event.copy)

    def _note_copy(self, source: nn.Module, copy: nn.Module) -> None:
        group = (self._infos.get(source) or self._start_group(source)).group
        group.has_copies = True
        self._infos.set(copy, CopyInfo(group, is_copy=True, is_late=group.is_used))

    def _start_group(self, source: nn.Module) -> CopyInfo:
        info = CopyInfo(CopyGroup(weakref.ref(source)))
        self._infos.set(source, info)
        return info

    def copy_info(self, root: nn.Module, starts_group: bool = False) -> CopyInfo:
        """Looks up `root`'s group. Starts a new one if it has none, or if `starts_group` is set."""
        part = self._copied_part(root)
        info = self._infos.get(part)
        return self._start_group(part) if info is None or starts_group else info

    def _copied_part(self, module: nn.Module) -> nn.Module:
        """Looks through wrappers for a copy or a copied original. Returns `module` if none."""
        inner = module
        while (info := self._infos.get(inner)) is None or not info.group.has_copies:
            trained = [child for child in inner.children() if parameter_holders(child)]
            if own_parameters(inner) or len(trained) != 1:
                return module
            (inner,) = trained
        return inner

    def model_copied_by(self, root: nn.Module, models: list[Model]) -> Model | None:
        """Returns the known model to record `root` under, or None if `root` is a new model.

        `root` joins a model if it is a short-lived copy, or the original of such copies.
        """
        if is_functional(root):
            return self._model_of_functional(root, models)
        copy_info = self.copy_info(root)
        model = copy_info.group.models.get(ModelSignature.of(root))
        if model is None or copy_info.is_late:
            return model
        if not copy_info.is_copy:  # the original, first called after one of its copies
            is_functional_model = any(member.is_functional for member in model.members)
            if model.has_stepped or is_functional_model or not torch.is_grad_enabled():
                return model
            return None
        # Copied before training began. It is a separate model (an ensemble member) if the original
        # is gone or has been called, or if an optimizer holds its weights. Else it is per-task.
        source = copy_info.group.source()
        if source is None or was_called(source):
            return None
        if copy_info.group.optimized is None:
            copy_info.group.optimized = optimized_parameters()
        if id(next(weights(root), None)) in copy_info.group.optimized:
            return None
        return model

    def _model_of_functional(self, root: nn.Module, models: list[Model]) -> Model | None:
        """Finds the model of a copy whose weights are computed tensors: no hook saw it made."""
        known = [source for model in models if (source := model.group.source()) is not None]
        source = _original_of(root, known) or _original_of(root, live_modules())
        if source is None:
            signature = ModelSignature.of(root)
            return next((m for m in models if m.signature == signature and not m.roots()), None)
        self._note_copy(self._copied_part(source), root)
        return self.copy_info(source).group.models.get(ModelSignature.of(source))


def model_wrapped_by(root: nn.Module, models: list[Model]) -> Model | None:
    """Returns the known model whose parameters `root` holds, if `root` is a rebuilt wrapper."""
    signature, inner = ModelSignature.of(root), parameter_holders(root)
    for model in models:
        if model.signature == signature:
            known = list(map(model.has, inner))
            if any(known) and all(known):
                return model
            if (any(known) or not inner) and not model.roots():
                return model
    return None


def was_called(root: nn.Module) -> bool:
    """Whether any part of a module has been called with gradients."""
    return any(TRACER.registry.target_of(module).last_called >= 0 for module in root.modules())


def _original_of(copy: nn.Module, modules: list[nn.Module]) -> nn.Module | None:
    """The module that a functional copy was made from: it has the same class and structure."""
    paths, behind = ModelSignature.of(copy).paths, parameter_behind(next(weights(copy), None))
    for module in modules:
        if not isinstance(copy, type(module)) or is_functional(module):
            continue
        if ModelSignature.of(module).paths != paths or not parameter_holders(module):
            continue
        if behind is None or any(behind is each for each in weights(module)):
            return module
    return None
