"""The part of an `influence` curve that is the module's memory.

Two effects are taken out. A skip connection or a short convolution dominates the first few lags.
And a parallel scan or an FFT leaves a floor of rounding error, which looks like endless memory.
"""

from typing import NamedTuple

import numpy as np

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.measures.norms import NormsByLag

_NEAR = 4  # distances
_FEWEST = 4  # distances beyond those, to fit a rate to
_HIGHEST_FLOOR = 3e-5  # of the peak. A scan in log space leaves 5e-6 in float32, and an FFT 1e-8.
_ABOVE_FLOOR = 10
_FLAT = 1.5
_FITTED_RANGE = 0.01
_DOMINATES = 2


class _Line(NamedTuple):
    """`start * factor ** distance`."""

    start: float
    factor: float


def memory_of(back: NormsByLag) -> NormsByLag:
    """The curve as a share of its start, with those two effects replaced by the fitted decay."""
    if not back.norms.any():
        return back
    curve = back.curve() if back.norms[0] else back.norms
    curve = curve / curve.max()
    first = np.flatnonzero(curve)[0]
    curve[:first] = curve[first]  # a delay is no decay
    end, has_floor = _end_of_signal(curve)
    line = _line(curve, _NEAR, end, _FEWEST)
    if line is not None:
        near = line.start * line.factor ** np.arange(_NEAR)
        if curve[:_NEAR].max() > _DOMINATES * near.max():
            curve[:_NEAR] = near
    if has_floor:
        line = line or _line(curve, 0, end, fewest=2) or _Line(1, 0)
        curve[end:] = curve[end - 1] * min(line.factor, 1) ** np.arange(1, len(curve) - end + 1)
    curve = curve / curve[0]
    return NormsByLag(curve, curve[None], back.samples, back.cut_short)


def _end_of_signal(curve: Floats) -> tuple[int, bool]:
    """The first distance past the signal, and whether a floor follows it rather than nothing."""
    level = float(np.median(curve[-max(len(curve) // 4, 1) :]))
    if 0 < level < _HIGHEST_FLOOR:
        end = int(np.flatnonzero(curve > _ABOVE_FLOOR * level)[-1]) + 1
        if _is_flat(curve[end:]):
            return end, True
    return int(np.flatnonzero(curve)[-1]) + 1, False


def _is_flat(rest: Floats) -> bool:
    """A floor is. A weak memory, such as that of a fresh Mamba, is as low but goes on falling."""
    half = len(rest) // 2
    return half > 0 and bool(np.median(rest[:half]) < _FLAT * np.median(rest[half:]))


def _line(curve: Floats, start: int, end: int, fewest: int) -> _Line | None:
    """Fits the first two decades from `start` on. None with too few points."""
    steps = start + np.flatnonzero(curve[start:end])
    if len(steps) < fewest:
        return None
    strong = np.count_nonzero(curve[steps] >= _FITTED_RANGE * curve[steps[0]])
    steps = steps[: max(strong, fewest)]
    slope, intercept = np.polyfit(steps, np.log(curve[steps]), 1)
    return _Line(float(np.exp(intercept)), float(np.exp(slope)))
