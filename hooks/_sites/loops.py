"""What the user's patterns may choose among loops that have not run yet."""

import re
from collections.abc import Iterable, Iterator
from types import FunctionType

from .._graph.targets import Builtin, Target
from .._intercept.loops.bytecode import has_loop
from .._intercept.process import TRACER
from .index import SiteIndex
from .select import chooses

_FIRST_NUMBERS = ("0", "1", "2")


def may_choose_loop(index: SiteIndex, patterns: Iterable[str] | None) -> bool:
    """Whether a loop could turn up that the patterns choose."""
    if not index.options.loops:
        return False
    paths = set(_paths_of_owners(index))
    if patterns is None:
        return bool(paths)
    return any(
        chooses(pattern, name)
        for pattern in patterns
        for path in paths
        for name in (path, *(f"{path}.loop{n}" for n in _numbers_in(pattern)))
    )


def _numbers_in(pattern: str) -> tuple[str, ...]:
    return (*_FIRST_NUMBERS, *re.findall(r"loop(\d+)", pattern))


def _paths_of_owners(index: SiteIndex) -> Iterator[str]:
    """The modules that have code of the user's, and the model, for a loop in the script."""
    is_one_builtin = not index.is_dict
    for target, path in index.paths.items():
        if any(_users_classes(target)):
            yield path
        is_one_builtin &= isinstance(target, Builtin)
    if not is_one_builtin:
        yield index.whole


def _users_classes(target: Target) -> Iterator[type]:
    if target.module is not None:
        classes = type(target.module).__mro__[:-1]
        yield from (cls for cls in classes if not cls.__module__.startswith("torch."))


def has_loop_in_a_method(index: SiteIndex) -> bool:
    """Whether a class of the model has a loop anywhere but in its constructor."""
    classes = {cls for target in index.paths for cls in _users_classes(target)}
    methods = (each for cls in classes for name, each in vars(cls).items() if name != "__init__")
    functions = (TRACER.wrappers.unwrap(f) or f for f in methods if type(f) is FunctionType)
    inner = (getattr(each, "__wrapped__", each) for each in functions)
    return any(type(each) is FunctionType and has_loop(each.__code__) for each in inner)
