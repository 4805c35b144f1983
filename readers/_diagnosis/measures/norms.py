"""The norm of a site's gradient at each lag, corrected for samples of different lengths.

At the lag where a short sample ends, the norm per sample jumps if that sample's gradient was larger
or smaller than the others'. That is no decay. `stats` lacks each sample's own norm, so the jumps
are estimated, and divided out ("bridged").
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidecar.readers._data.series import Floats, Series

_SETTLING = 3  # the first steps back of an LSTM's h are unlike their neighbours
_WIDEST_GAP = 16
_STRAIGHTER = 10
# Near float32's smallest normal number a gradient loses its digits, and may stick at one value.
_UNDERFLOW = 1e-36

# For `memory_of`.
_NEAR = 4  # lags
_FEWEST = 4  # lags beyond those, to fit a rate to
_HIGHEST_FLOOR = 3e-5  # of the peak. A scan in log space leaves 5e-6 in float32, and an FFT 1e-8.
_ABOVE_FLOOR = 10
_FLAT = 1.5
_FITTED_RANGE = 0.01
_DOMINATES = 2


@dataclass(frozen=True)
class NormsByLag:
    """Norms per sample present, by steps back, as far as they are finite."""

    norms: Floats
    by_signal: Floats
    samples: Floats
    cut_short: bool
    """Whether a non-finite value ended the norms before the sequence did."""

    @property
    def trusted(self) -> NDArray[np.bool_]:
        """True at each step whose norm is safely above underflow."""
        return self.norms > min(_UNDERFLOW, float(self.norms[0]) * 1e-6)

    def curve(self) -> Floats:
        """The share left of the norm at the origin.

        Bridging every jump is exact where all samples decay alike, and then straightens the curve.
        But an LSTM's gradient often grows in a sample's first timesteps, just before it leaves, and
        bridging would add those growths up to an explosion. So it otherwise goes no further than a
        mean over each sample's timesteps explains, and only if the curve looks like that.
        """
        plain: Floats = self.norms / self.norms[0]
        if not np.diff(self.samples).any():
            return plain
        bridged, unaveraged = plain * self._bridges(), plain * self._unaveraging()
        straightest = min(bridged, unaveraged, key=lambda curve: self.line(curve)[1])
        if _STRAIGHTER * self.line(straightest)[1] < self.line(plain)[1]:
            return straightest
        if self.line(unaveraged, start=1)[1] < self.line(plain, start=1)[1]:
            return np.clip(bridged, plain, unaveraged)
        return plain

    def line(self, curve: Floats, start: int = 0) -> tuple[float, float]:
        """The slope of the curve's log and its misfit, by least squares weighted by samples."""
        steps = start + np.flatnonzero(self.trusted[start:])
        if len(steps) < 2:
            return np.nan, np.nan
        logs, weights = np.log(curve[steps]), np.sqrt(self.samples[steps])
        line = np.polyfit(steps, logs, 1, w=weights)
        return float(line[0]), float(np.linalg.norm((logs - np.polyval(line, steps)) * weights))

    def _unaveraging(self) -> Floats:
        """The factors that undo the jumps if each sample's gradient goes as 1 / its length."""
        ending = np.maximum(-np.diff(self.samples, append=0), 0)
        energy = np.cumsum((ending / np.arange(1, len(ending) + 1) ** 2)[::-1])[::-1]
        with np.errstate(invalid="ignore"):  # 0 / 0 past the last sample
            squares = self.samples / self.samples[0] * energy[0] / energy
        factors: Floats = np.fmax(np.sqrt(squares), 1)
        return factors

    def _bridges(self) -> Floats:
        """The factors that give each jump the rate of the steps on either side."""
        jumps = self._jumps(self.norms)
        # A sample that leaves moves every signal, and settling only some: take the least.
        each = np.stack([self._jumps(norms)[:_SETTLING] for norms in self.by_signal])
        jumps[:_SETTLING] = np.take_along_axis(each, np.abs(each).argmin(0)[None], 0)[0]
        factors: Floats = np.exp(-np.cumsum([0, *jumps]))
        return factors

    def _jumps(self, norms: Floats) -> Floats:
        """Where a sample leaves: that step's log rate, less that of the nearest where none does."""
        rates = np.diff(np.log(np.where(self.trusted & (norms > 0), norms, np.nan)))
        same = np.diff(self.samples) == 0
        sound, left = (np.flatnonzero(np.isfinite(rates) & kind) for kind in (same, ~same))
        jumps = np.zeros(len(rates))
        if len(sound):
            gaps = np.diff(sound, prepend=-1, append=len(rates))[np.searchsorted(sound, left)]
            left = left[gaps <= _WIDEST_GAP]
            jumps[left] = rates[left] - np.interp(left, sound, rates[sound])
        return jumps


def carried(signals: dict[str, Series]) -> dict[str, Series]:
    """The signals that carry gradient back in time, without outputs such as a cell's logits."""
    state = {name: rows for name, rows in signals.items() if rows.squares[rows.t > 0].any()}
    starts = any(rows.squares[rows.t == 0].any() for rows in state.values())
    sound = not any(rows.nonfinite.any() for name, rows in signals.items() if name not in state)
    return state if starts and sound else signals


def pool_by_lag(by_name: dict[str, Series]) -> NormsByLag:
    """Pools signals, whose `t` must count steps back, into one norm per step."""
    signals = list(by_name.values())
    length = max(int(rows.t.max(initial=0)) for rows in signals) + 1
    squares, present = np.zeros((len(signals), length)), np.zeros(length)
    for row, rows, weights in zip(squares, signals, _weights(signals), strict=True):
        total = np.bincount(rows.t, weights, length)
        with np.errstate(over="ignore"):
            np.divide(np.bincount(rows.t, rows.squares, length), total, row, where=total > 0)
        row[rows.t[rows.nonfinite > 0]] = np.inf
        present = np.maximum(present, np.bincount(rows.t, rows.samples, length))
    with np.errstate(over="ignore"):
        norms = np.sqrt(squares.sum(0))
    # What came before an overflow still shows the explosion.
    end = int(np.flatnonzero(~np.isfinite(norms)).min(initial=length))
    return NormsByLag(norms[:end], np.sqrt(squares[:, :end]), present[:end], end < length)


def _weights(signals: list[Series]) -> list[Floats]:
    """Each row's samples, times their sequence's size at its origin against the largest."""
    count = max(int(rows.sequence.max(initial=0)) for rows in signals) + 1
    sizes = np.zeros(count)
    for rows in signals:
        origins = rows[rows.t == 0]
        sizes += np.bincount(origins.sequence, origins.squares / origins.samples, count)
    sizes = sizes / sizes.max() if 0 < sizes.max() < np.inf else np.ones(count)
    return [rows.samples * sizes[rows.sequence] for rows in signals]


def memory_of(back: NormsByLag) -> NormsByLag:
    """The part of an `influence` curve that is the module's memory, as a share of its start.

    Two effects are replaced by the fitted decay. A skip connection or a short convolution dominates
    the first few lags. And a parallel scan or an FFT leaves a floor of rounding error, which looks
    like endless memory.
    """
    if not back.norms.any():
        return back
    curve = back.curve() if back.norms[0] else back.norms
    curve = curve / curve.max()
    first = np.flatnonzero(curve)[0]
    curve[:first] = curve[first]  # a delay is no decay
    end, has_floor = _end_of_signal(curve)
    fitted = _exponential(curve, _NEAR, end, _FEWEST)
    if fitted is not None:
        start, factor = fitted
        near = start * factor ** np.arange(_NEAR)
        if curve[:_NEAR].max() > _DOMINATES * near.max():
            curve[:_NEAR] = near
    if has_floor:
        _, factor = fitted or _exponential(curve, 0, end, fewest=2) or (1, 0)
        curve[end:] = curve[end - 1] * min(factor, 1) ** np.arange(1, len(curve) - end + 1)
    curve = curve / curve[0]
    return NormsByLag(curve, curve[None], back.samples, back.cut_short)


def _end_of_signal(curve: Floats) -> tuple[int, bool]:
    """The first lag past the signal, and whether a floor follows it rather than nothing."""
    level = float(np.median(curve[-max(len(curve) // 4, 1) :]))
    if 0 < level < _HIGHEST_FLOOR:
        end = int(np.flatnonzero(curve > _ABOVE_FLOOR * level)[-1]) + 1
        if _is_flat(curve[end:]):
            return end, True
    return int(np.flatnonzero(curve)[-1]) + 1, False


def _is_flat(rest: Floats) -> bool:
    """Whether a tail is a floor. The weak memory of a fresh Mamba is as low, but keeps falling."""
    half = len(rest) // 2
    return half > 0 and bool(np.median(rest[:half]) < _FLAT * np.median(rest[half:]))


def _exponential(curve: Floats, start: int, end: int, fewest: int) -> tuple[float, float] | None:
    """Fits `a * b ** lag` to the first two decades from `start` on. None with too few points."""
    steps = start + np.flatnonzero(curve[start:end])
    if len(steps) < fewest:
        return None
    strong = np.count_nonzero(curve[steps] >= _FITTED_RANGE * curve[steps[0]])
    steps = steps[: max(strong, fewest)]
    slope, intercept = np.polyfit(steps, np.log(curve[steps]), 1)
    return float(np.exp(intercept)), float(np.exp(slope))
