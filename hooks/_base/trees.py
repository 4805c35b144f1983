"""Tensors inside the tuples, lists, dicts and dataclasses that modules take and return."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, TypeAlias

from torch import Tensor, nn

Path: TypeAlias = tuple[int, ...]
"""Positions from the outside in. A tensor keeps its path when a neighbour is None."""
_MAX_DEPTH = 8  # containers may hold themselves


def tensors_in(value: Any, path: Path = ()) -> list[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        return [(path, value)]
    found: list[tuple[Path, Tensor]] = []
    if len(path) < _MAX_DEPTH:
        for position, item in enumerate(_items(value)):
            found += tensors_in(item, (*path, position))
    return found


def replace(value: Any, change: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """`value` with each tensor changed. Containers in which nothing changes are not copied."""
    if isinstance(value, Tensor):
        return change(path, value)
    old = list(_items(value)) if len(path) < _MAX_DEPTH else []
    new = [replace(item, change, (*path, position)) for position, item in enumerate(old)]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(new)
    if isinstance(value, tuple | list):
        return type(value)(new)
    result = copy.copy(value)
    for key, item in zip(_keys(value), new, strict=True):
        _put(result, key, item)
    return result


def swap(
    value: Any, change: Callable[[Path, Tensor], Tensor], undo: list[Any], depth: int = 0
) -> Any:
    """Like `replace`, but lists, dicts and dataclasses stay themselves: they may be written to."""
    if isinstance(value, Tensor):
        return change((), value)
    old = list(_items(value)) if depth < _MAX_DEPTH else []
    new = [swap(item, change, undo, depth + 1) for item in old]
    if isinstance(value, tuple):
        same = all(a is b for a, b in zip(old, new, strict=True))
        return value if same else getattr(value, "_make", type(value))(new)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return value
    for key, before, after in zip(_keys(value) if old else (), old, new, strict=True):
        if after is not before:
            _put(value, key, after)
            undo.append((value, key, before, after))
    return value


def unswap(undo: list[Any]) -> None:
    """Puts back what the module has not itself overwritten."""
    for container, key, before, after in reversed(undo):
        if dict(zip(_keys(container), _items(container), strict=True)).get(key) is after:
            _put(container, key, before)
    undo.clear()


def outputs_in(value: Any) -> list[tuple[Path, Tensor]]:
    """Looks into a plain object too, if that is all that a module returns."""
    found = tensors_in(value)
    if found or isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
        return found
    return tensors_in(dict(vars(value)))


def _keys(value: Any) -> list[Any]:
    if isinstance(value, list | Mapping):
        return list(range(len(value)) if isinstance(value, list) else value)
    return [field.name for field in dataclasses.fields(value)]


def _put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = item
    else:
        object.__setattr__(container, key, item)


def _items(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def positions(function: Callable[..., Any], given: int, keywords: Mapping[str, Any]) -> list[int]:
    """Where each keyword argument stands, so that `f(x, h)` and `f(h=h, x=x)` number alike."""
    names = _parameter_names(function)
    others = sorted(key for key in keywords if key not in names)
    end = max(given, len(names))
    found = [names.index(key) if key in names else end + others.index(key) for key in keywords]
    # A keyword-only argument after *args must not land on one of them.
    return found if min(found, default=given) >= given else [at + given for at in found]


@lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]
