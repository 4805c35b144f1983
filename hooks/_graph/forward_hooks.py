"""Our own hooks before and after `forward`. Unlike torch's, they see `module.forward(x)` too."""

from collections.abc import Callable
from typing import Any, TypeAlias


class ForwardCall:
    """One call of `forward` that has not returned yet, as the hooks see it."""

    __slots__ = ("args", "in_checkpoint", "kwargs", "on_exit", "target")

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """What `forward` will be given, after `self`. A hook may replace them before the call."""
    in_checkpoint: bool
    """A checkpoint with `use_reentrant=False` holds the tensors that it saves."""
    on_exit: tuple[Callable[[], None], ...]
    """Functions to call when it returns or raises. A hook may add some."""


AfterForward: TypeAlias = Callable[[ForwardCall, Any], Any]
"""Takes the call and its output. It returns another output, or None to leave that as it is."""

BeforeForward: TypeAlias = Callable[[ForwardCall], AfterForward | None]
"""Runs before each call that has gradients on. It returns the hook to run afterwards, if any."""
