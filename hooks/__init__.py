"""Everything that runs inside a rank: record gradients at every timestep, or change them."""

from ._base.unsupported import fallbacks, is_about_torch
from ._base.versions import UnsupportedTorch, is_tested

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
try:
    from ._incidents.reproduce import reproduce
    from ._intercept.taps import tap
    from ._recording.capture import capture
    from ._steering.rules import clamp, clip_norm, route, rule, surrogate
    from ._steering.steer import steer
    from ._watching.watch import watch
except (AttributeError, ImportError, TypeError) as error:
    # A private name may be gone from a newer torch, and that must not stop a script that watches.
    if is_tested() or not is_about_torch(error):
        raise
    _load_failure = UnsupportedTorch(f"{type(error).__name__}: {error}")
    globals().update(fallbacks(__all__, _load_failure))
