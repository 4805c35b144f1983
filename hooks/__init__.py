"""Everything that runs inside a rank: record gradients at every timestep, or change them."""

from ._intercept.taps import tap
from ._recording.capture import capture
from ._recording.incidents.reproduce import reproduce
from ._recording.watch import watch
from ._steering.rules import clamp, clip_norm, route, rule, surrogate
from ._steering.steer import steer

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
