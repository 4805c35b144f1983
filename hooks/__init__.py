"""Everything that runs inside a rank: record gradients at every timestep, or change them."""

from typing import TYPE_CHECKING, Any

from ._base.versions import UnsupportedTorch, fallbacks, is_about_torch, is_tested

__all__ = [
    "capture",
    "clamp",
    "clip_norm",
    "reproduce",
    "route",
    "rule",
    "steer",
    "surrogate",
    "tap",
    "watch",
]

_load_failure: UnsupportedTorch | None = None


def _fall_back(names: list[str], error: Exception) -> UnsupportedTorch:
    """A private name may be gone from a newer torch, and that must not stop the script."""
    if is_tested() or not is_about_torch(error):
        raise error
    failure = UnsupportedTorch(f"{type(error).__name__}: {error}")
    globals().update(fallbacks(names, failure))
    return failure


try:
    from ._incidents.reproduce import reproduce
    from ._intercept.taps import tap
    from ._recording.capture import capture
    from ._steering.rules import clamp, clip_norm, route, rule, surrogate
    from ._steering.steer import steer
except (AttributeError, ImportError, TypeError) as error:
    _load_failure = _fall_back(__all__, error)

if TYPE_CHECKING:
    from ._watching.watch import watch
else:

    def __getattr__(name: str) -> Any:
        """Imports `watch` at first use. It needs Unix, and the other functions do not."""
        if name != "watch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from ._watching.watch import watch
        except (AttributeError, ImportError, TypeError) as error:
            _fall_back([name], error)
            return globals()[name]
        globals()[name] = watch
        return watch

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
