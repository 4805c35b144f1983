"""Finds the outermost module that holds a given one, as the script names no model."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from .._base.modules import class_name, unwrap
from .._base.private import children, own_parameters
from .._sites.index import tree

Value = TypeVar("Value")


class ModelSignature(NamedTuple):
    """A class name and the paths of all submodules, which a model and its copies share."""

    name: str
    paths: tuple[str, ...]

    @classmethod
    def of(cls, root: nn.Module) -> "ModelSignature":
        return cls(class_name(root), tuple(each.path for each in tree([("", root)], ())))


class ByModule(Generic[Value]):
    """A weak dict of modules. It goes by `id`, as a module may define `__eq__`."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[nn.Module], Value]] = {}

    def get(self, module: nn.Module) -> Value | None:
        item = self._items.get(id(module))
        return None if item is None else item[1]

    def set(self, module: nn.Module, value: Value) -> None:
        key, items = id(module), self._items
        items[key] = weakref.ref(module, lambda _: items.pop(key, None)), value


class ModuleParents:
    """Finds outermost modules by a heap scan, which is slow, and so done once per signature."""

    def __init__(self) -> None:
        self._parents: ByModule[weakref.ref[nn.Module]] = ByModule()
        self._outermost_signatures: set[ModelSignature] = set()

    def note_child(self, parent: nn.Module, child: nn.Module) -> None:
        """Called when a module is given a submodule. A shared one keeps its first parent."""
        if self._parent(child) is None:
            self._parents.set(child, weakref.ref(parent))

    def _parent(self, module: nn.Module) -> nn.Module | None:
        """The module that this one was added to, if it still holds it."""
        ref = self._parents.get(module)
        parent = None if ref is None else ref()
        if parent is not None and any(child is module for child in children(parent).values()):
            return parent
        return None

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
        while (parent := self._parent(module)) is not None and id(parent) not in seen:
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


def _live(cls: type[Value]) -> list[Value]:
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
