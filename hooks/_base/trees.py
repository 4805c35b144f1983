"""Finds and replaces the tensors inside a module's nested arguments and results.

torch's pytree does the walking, so classes registered with it work. It treats dataclasses and
subclasses of list, tuple and dict as leaves, so this file opens those itself.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, TypeAlias

from torch import Tensor, nn

from .private import pytree

Path: TypeAlias = tuple[int, ...]
"""Where a tensor is in a nested value: `(1, 0)` is `value[1][0]`. A None takes a position too."""
Change: TypeAlias = Callable[[Tensor], Tensor]
_ATOMS = frozenset({type(None), bool, int, float, str})
_MOST_VISITS = 8  # a container may hold itself


class _Visits(Counter[int]):
    """An `is_leaf` for pytree that counts visits, to stop at a container that holds itself."""

    def __call__(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return True
        self[id(value)] += 1
        return self[id(value)] > _MOST_VISITS


def tensors_in(value: Any, path: Path = ()) -> list[tuple[Path, Tensor]]:
    """Every tensor in a value, with its path."""
    if isinstance(value, Tensor):
        return [(path, value)]
    if type(value) is not tuple:
        return _find(value, path, _Visits())
    # A cell takes and returns plain tuples at every timestep, and pytree takes 10 µs to start.
    found = []
    for k, item in enumerate(value):
        if isinstance(item, Tensor):
            found.append(((*path, k), item))
        elif type(item) not in _ATOMS:
            found += tensors_in(item, (*path, k))
    return found


def _find(value: Any, root: Path, visits: _Visits) -> list[tuple[Path, Tensor]]:
    leaves, spec = pytree.tree_flatten(value, is_leaf=visits)
    found: list[tuple[Path, Tensor]] = []
    for path, leaf in zip(_paths(spec, root), leaves, strict=True):
        if isinstance(leaf, Tensor):
            found.append((path, leaf))
        elif visits[id(leaf)] <= _MOST_VISITS and (contents := _contents(leaf)):
            found += _find(contents, path, visits)
    return found


def _paths(spec: Any, path: Path) -> list[Path]:
    if spec.is_leaf():
        return [path]
    children = spec.children() if hasattr(spec, "children") else spec.children_specs  # torch 2.9
    return [leaf for k, child in enumerate(children) for leaf in _paths(child, (*path, k))]


def outputs_in(value: Any) -> list[tuple[Path, Tensor]]:
    """Like `tensors_in`, but looks into a plain object too, if that is all a module returns."""
    found = tensors_in(value)
    if found or isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
        return found
    return tensors_in(dict(vars(value)))


def map_tensors(value: Any, change: Change) -> Any:
    """`value` with each tensor changed. If no tensor changes, it is `value` itself."""
    pairs = [(tensor, change(tensor)) for _, tensor in tensors_in(value)]
    replacements = _Replacements({id(old): new for old, new in pairs if new is not old})
    try:
        return replacements.apply(value) if replacements else value
    finally:
        replacements.clear()  # pytree leaves `is_leaf` in a reference cycle


class _Replacements(dict[int, Tensor]):
    """New tensors, by the `id` of the old. A container that holds none of those is not copied."""

    def apply(self, value: Any) -> Any:
        return pytree.tree_map(self._rebuild, value, is_leaf=self._is_untouched)

    def _is_untouched(self, part: Any) -> bool:
        return not any(id(tensor) in self for _, tensor in tensors_in(part))

    def _rebuild(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.get(id(leaf), leaf)
        if self._is_untouched(leaf):
            return leaf
        return _with_contents(leaf, self.apply(_contents(leaf)))


class Substitution:
    """Puts other tensors into a call's arguments for as long as the call runs.

    Lists, dicts and dataclasses stay the caller's own objects, as the module may write to them.
    """

    def __init__(self, change: Change) -> None:
        self._change = change
        self._written: list[tuple[Any, Any, Any, Any]] = []  # container, key, old, new
        self._opened: set[int] = set()

    def apply(self, value: Any) -> Any:
        """What to pass in place of `value`."""
        return pytree.tree_map(self._substitute, value, is_leaf=_is_mutable)

    def _substitute(self, leaf: Any) -> Any:
        if not _is_mutable(leaf):
            return map_tensors(leaf, self._change)
        if id(leaf) not in self._opened:
            self._opened.add(id(leaf))
            for key, old in _contents(leaf).items():
                if tensors_in(old) and (new := self.apply(old)) is not old:
                    _put(leaf, key, new)
                    self._written.append((leaf, key, old, new))
        return leaf

    def undo(self) -> None:
        """Puts back what the module has not itself overwritten."""
        while self._written:
            container, key, old, new = self._written.pop()
            if _contents(container).get(key) is new:
                _put(container, key, old)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | MutableMapping) or _is_dataclass(value)


def _contents(value: Any) -> dict[Any, Any]:
    """A container's items as a plain dict. Empty for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_contents(container: Any, contents: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return type(container)(contents.values())
    if not _is_mutable(container):
        return MappingProxyType(contents)
    result = copy.copy(container)
    for key, item in contents.items():
        _put(result, key, item)
    return result


def _put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # a dataclass may be frozen
