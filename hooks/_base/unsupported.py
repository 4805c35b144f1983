"""The public functions, for a release of torch on which the hooks cannot even be imported."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NoReturn

from .versions import UnsupportedTorch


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
