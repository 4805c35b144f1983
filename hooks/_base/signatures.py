"""The signature of a module's `forward`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any


def keyword_positions(
    function: Callable[..., Any], given: int, keywords: Mapping[str, Any]
) -> list[int]:
    """The position of each keyword argument, so that `f(x, h)` and `f(h=h, x=x)` get the same."""
    names = _parameter_names(function)
    others = sorted(key for key in keywords if key not in names)
    end = max(given, len(names))
    found = [names.index(key) if key in names else end + others.index(key) for key in keywords]
    if min(found, default=given) < given:
        return [at + given for at in found]  # keyword-only arguments come after all of *args
    return found


@lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(signature_of(function).parameters)[1:]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A function's signature. Its annotations may name things that exist only for type checkers."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
