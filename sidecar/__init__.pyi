from sidecar import hooks as hooks
from sidecar import readers as readers
from sidecar.hooks import capture, clamp, clip_norm, route, rule, steer, surrogate, tap, watch
from sidecar.notebook import examine
from sidecar.readers import compare, open_run

__all__ = [
    "capture",
    "clamp",
    "clip_norm",
    "compare",
    "examine",
    "open_run",
    "route",
    "rule",
    "steer",
    "surrogate",
    "tap",
    "watch",
]
