"""Matches the user's site patterns against a model's targets, and against loops to come."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from types import FunctionType

from sidecar.terms import words

from .._base.modules import is_callable
from .._graph.targets import Builtin, Fused, Target
from .._intercept.loops.bytecode import has_loop
from .._intercept.loops.target import Loop
from .._intercept.process import TRACER
from .index import SiteIndex
from .site import Site

Patterns = tuple[str, ...] | None
"""None chooses the default sites."""
_LISTED = 40
_FIRST_NUMBERS = ("0", "1", "2")


def chooses(pattern: str, name: str) -> bool:
    """Whether a path or pattern chooses a name."""
    return pattern == name or fnmatchcase(name, pattern)


def candidates(index: SiteIndex, target: Target, patterns: Patterns) -> list[Site]:
    """The sites of a target that the patterns choose. See `is_live` for which count so far."""
    path, names = index.paths[target], index.names(target)

    def is_chosen(name: str) -> bool:
        return patterns is None or any(chooses(p, path) or chooses(p, name) for p in patterns)

    if isinstance(target, Builtin):
        time_dim = 0 if isinstance(target, Fused) else None
        return [
            Site(path, target, names, layer, named=True, time_dim=time_dim, suffix=suffix)
            for layer, suffix in enumerate(target.site_suffixes())
            if is_chosen(path + suffix)
        ]
    if isinstance(target, Loop):
        if not (is_chosen(path) or is_chosen(path.rpartition(".")[0])):
            return []
        time_dim, batch_dim = index.options.dims(path)
        if time_dim is not None and path not in index.options.batch_dim:
            batch_dim = None  # it counts the axes of a whole sequence
        return [Site(path, target, names, named=True, batch_dim=batch_dim)]
    if not is_chosen(path):
        return []
    named = target.is_always_site or path in (patterns or ()) or path in index.options.time_dim
    return [Site(path, target, names, 0, named, *index.options.dims(path))]


def is_live(index: SiteIndex, site: Site) -> bool:
    """Whether a candidate is a site by now: it is named or was seen in a loop, and is alive."""
    return (site.named or site.target in index.found) and not site.target.has_died


def callable_targets(index: SiteIndex) -> list[Target]:
    """Every target except containers without a `forward`."""
    return [each for each in index.paths if each.module is None or is_callable(each.module)]


def listing(index: SiteIndex) -> list[str]:
    """Every name that could be given as a site, the default ones first."""
    targets = sorted(callable_targets(index), key=lambda target: not index.is_default(target))
    names = [index.paths[each] + suffix for each in targets for suffix in each.site_suffixes()]
    return [*index.tensors, *names]


def exists(index: SiteIndex, pattern: str) -> bool:
    """Whether a pattern chooses anything that could be a site."""
    if any(chooses(pattern, name) for name in index.tensors):
        return True
    return any(candidates(index, target, (pattern,)) for target in callable_targets(index))


def shortlist(names: Iterable[str]) -> str:
    """Joins names for a message, and cuts a long list short."""
    return words.shortlist(names, _LISTED)


def may_choose_loop(index: SiteIndex, patterns: Iterable[str] | None) -> bool:
    """Whether a loop could turn up that the patterns choose."""
    if not index.options.loops:
        return False
    paths = set(_paths_of_owners(index))
    if patterns is None:
        return bool(paths)
    for pattern in patterns:
        numbers = (*_FIRST_NUMBERS, *re.findall(r"loop(\d+)", pattern))
        names = (*paths, *(f"{path}.loop{number}" for path in paths for number in numbers))
        if any(chooses(pattern, name) for name in names):
            return True
    return False


def _paths_of_owners(index: SiteIndex) -> Iterator[str]:
    """The modules that have code of the user's, and the model, for a loop in the script."""
    is_one_builtin = not index.is_dict
    for target, path in index.paths.items():
        if user_classes([target]):
            yield path
        is_one_builtin &= isinstance(target, Builtin)
    if not is_one_builtin:
        yield index.whole


def user_classes(targets: Iterable[Target]) -> set[type]:
    """The classes of these targets' modules, and their bases, except those of torch."""
    kinds = {type(target.module) for target in targets if target.module is not None}
    bases = (base for cls in kinds for base in cls.__mro__[:-1])
    return {base for base in bases if not base.__module__.startswith("torch.")}


def has_loop_in_a_method(index: SiteIndex) -> bool:
    """Whether a class of the model has a loop anywhere but in its constructor."""
    classes = user_classes(index.paths)
    methods = (each for cls in classes for name, each in vars(cls).items() if name != "__init__")
    functions = (TRACER.wrappers.unwrap(f) or f for f in methods if type(f) is FunctionType)
    inner = (getattr(each, "__wrapped__", each) for each in functions)
    return any(type(each) is FunctionType and has_loop(each.__code__) for each in inner)
