"""Finds the outermost module that holds a given one, as the script names no model."""

import gc
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .._base.modules import class_name, unwrap
from .._base.private import own_parameters
from .._sites.tree import tree
from .tracker import CopyTracker

Found = TypeVar("Found")


class ModelSignature(NamedTuple):
    """A class name and the paths of all submodules, which a model and its copies share."""

    name: str
    paths: tuple[str, ...]

    @classmethod
    def of(cls, root: nn.Module) -> "ModelSignature":
        return cls(class_name(root), tuple(each.path for each in tree([("", root)], ())))


class LiveModules:
    """Finds outermost modules by a heap scan, which is slow, and so done once per signature."""

    def __init__(self, tracker: CopyTracker) -> None:
        self._tracker = tracker
        self._outermost_signatures: set[ModelSignature] = set()

    def outermost(self, module: nn.Module) -> nn.Module:
        """The outermost module that holds this one."""
        guess = self._guess(module)
        if ModelSignature.of(guess) in self._outermost_signatures:
            return guess
        parents: dict[int, nn.Module] = {}
        for parent in live_modules():
            for child in parent.children():
                parents.setdefault(id(child), parent)
        while id(module) in parents:
            module = parents.pop(id(module))
        self._outermost_signatures.add(ModelSignature.of(unwrap(module)))
        return unwrap(module)

    def _guess(self, module: nn.Module) -> nn.Module:
        """The outermost module according to the registration hooks, which may have missed some."""
        seen = {id(module)}
        while (parent := self._tracker.parent(module)) is not None and id(parent) not in seen:
            module = parent
            seen.add(id(module))
        return unwrap(module)


def live_modules() -> list[nn.Module]:
    """Every module in the process."""
    return [module for module in _live(nn.Module) if "_modules" in vars(module)]


def live_roots() -> list[nn.Module]:
    """Every module that no other holds."""
    modules = live_modules()
    inner = {id(child) for module in modules for child in module.children()}
    return [unwrap(module) for module in modules if id(module) not in inner]


def optimized_parameters() -> set[int]:
    """The `id` of every parameter that some optimizer has."""
    optimizers = _live(torch.optim.Optimizer)
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def _live(cls: type[Found]) -> list[Found]:
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def weights(root: nn.Module) -> Iterator[Any]:
    """What a module and those inside it have as parameters. A functional copy has plain tensors."""
    for module in root.modules():
        yield from (each for each in own_parameters(module).values() if each is not None)


def parameter_holders(root: nn.Module) -> list[nn.Module]:
    """The modules that have parameters of their own."""
    return [module for module in root.modules() if own_parameters(module)]


def is_functional(root: nn.Module) -> bool:
    """Whether computed tensors have replaced a module's parameters, as in MAML."""
    return not isinstance(next(weights(root), None), nn.Parameter | None)
