"""Deciding whether a module that is called for the first time is a new model, or a known one."""

import torch
from torch import nn

from .._base.modules import parameter_behind
from .._base.private import own_parameters
from .._intercept.process import TRACER
from .model import Model
from .modules import (
    ModelSignature,
    is_functional,
    live_modules,
    optimized_parameters,
    parameter_holders,
    weights,
)
from .tracker import CopyInfo, CopyTracker


class CopyClassifier:
    """Tells short-lived copies, one per task, from copies that train side by side.

    The first kind joins its original's model, and the second is a model of its own. The guess may
    be wrong: `Model` splits a copy off if it turns out to keep training.
    """

    def __init__(self, tracker: CopyTracker, models: list[Model]) -> None:
        self._tracker, self._models = tracker, models

    def copy_info(self, root: nn.Module) -> CopyInfo:
        """A model's place in its `CopyGroup`. A wrapper has that of the module inside it."""
        return self._tracker.of(self.copied_part(root))

    def copied_part(self, module: nn.Module) -> nn.Module:
        """The copied module inside any wrappers, or else the module itself."""
        inner = module
        while not self._tracker.is_related(inner):
            trained = [child for child in inner.children() if parameter_holders(child)]
            if own_parameters(inner) or len(trained) != 1:
                return module
            (inner,) = trained
        return inner

    def model_wrapped_by(self, root: nn.Module) -> Model | None:
        """The model that has these parameters, if `root` is its wrapper that was made anew."""
        signature, inner = ModelSignature.of(root), parameter_holders(root)
        for model in self._models:
            if model.signature == signature:
                known = list(map(model.has, inner))
                if any(known) and all(known):
                    return model
                if (any(known) or not inner) and not model.roots():
                    return model
        return None

    def model_copied_by(self, root: nn.Module) -> Model | None:
        """The model of which `root` is a short-lived copy, or the original of such copies."""
        if is_functional(root):
            return self._model_of_functional(root)
        copy_info = self.copy_info(root)
        model: Model | None = copy_info.group.models.get(ModelSignature.of(root))
        if model is None or copy_info.is_late:
            return model
        if not copy_info.is_copy:
            is_functional_model = any(member.is_functional for member in model.members)
            if model.has_stepped or is_functional_model or not torch.is_grad_enabled():
                return model
            return None
        # Copied before training began: for a first batch of tasks, or for an ensemble.
        source = copy_info.group.source()
        if source is None or was_called(source):
            return None
        if copy_info.group.optimized is None:
            copy_info.group.optimized = optimized_parameters()
        if id(next(weights(root), None)) in copy_info.group.optimized:
            return None
        return model

    def _model_of_functional(self, root: nn.Module) -> Model | None:
        """Searches for a functional copy's original, as no hook sees such a copy being made."""
        known = [source for model in self._models if (source := model.group.source()) is not None]
        source = _original_of(root, known) or _original_of(root, live_modules())
        if source is None:
            signature = ModelSignature.of(root)
            return next(
                (m for m in self._models if m.signature == signature and not m.roots()), None
            )
        self._tracker.note_copy(self.copied_part(source), root)
        model: Model | None = self.copy_info(source).group.models.get(ModelSignature.of(source))
        return model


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
