"""Which releases of torch are known to work, and what the public functions do on others.

This file uses no private API, so it loads on any release.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

TESTED = ("2.13.0",)


class UnsupportedTorch(RuntimeError):
    """This release of torch has changed something that the hooks rely on."""

    def __init__(self, change: str) -> None:
        super().__init__(
            f"torch {torch.__version__} is not supported by this release of grad-sidecar "
            f"({change}). Upgrade grad-sidecar, or use torch {TESTED[-1]}"
        )


def is_tested() -> bool:
    """Whether the test suite has passed on the installed torch. A nightly build does not count."""
    return str(torch.__version__).partition("+")[0] in TESTED


def is_about_torch(error: Exception) -> bool:
    """False if the import failed for want of some other package."""
    return not isinstance(error, ImportError) or (error.name or "").startswith("torch")


def fallbacks(names: Iterable[str], unsupported: UnsupportedTorch) -> dict[str, Callable[..., Any]]:
    """`watch` says why it records nothing, `tap` does nothing, and the others raise."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported

    def watch(model: Any, **options: Any) -> ExitStack:
        from sidecar.client.reporting import stand_down  # the client needs Unix

        stand_down(str(unsupported))
        return ExitStack()  # like a handle, it can be closed, or used in a `with`

    def tap(tensor: Any, name: str) -> Any:
        return tensor

    return dict.fromkeys(names, refuse) | {"watch": watch, "tap": tap}
