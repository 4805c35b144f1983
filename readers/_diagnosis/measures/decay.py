"""How a site's gradient changes as it goes back in time, and the verdict on that.

docs/diagnosis.md states the thresholds below.
"""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

import numpy as np

from sidecar.readers._data.series import Floats, Series
from sidecar.readers._diagnosis.measures.norms import NormsByLag, carried, memory_of, pool_by_lag
from sidecar.terms.signals import Group, group_of

Verdict = Literal["vanishing", "exploding", "stable", "unknown"]

LEFT = 0.01
"""The share of the gradient that is left at the horizon."""
VANISHING = 0.98
EXPLODING = 1.02
GROWTH = 100.0
_SHORTEST = 3
_TINY = 1e-20  # the square of a smaller gradient underflows float32

ADD_REACH = "Record with --signals state,reach to measure it"
_HIDDEN = f"so the plain gradient can look flat even if nothing is remembered. {ADD_REACH}"


class NoVerdictReason(Enum):
    """Why a step has no verdict. The values are the words of `Site.reason`."""

    NOT_RECORDED = f"neither state nor reach was recorded. {ADD_REACH}"
    MIXED_LENGTHS = f"the samples differ in length, {_HIDDEN}"
    EARLY_LOSS = f"the loss may enter before the last timestep, {_HIDDEN}"
    NO_GRADIENT = "the gradient is zero at every timestep"
    NONFINITE = "the gradient is not finite"
    TOO_SHORT = f"the gradient spans fewer than {_SHORTEST} timesteps"
    TINY_ORIGIN = "the gradient is near underflow where it enters, so its decay cannot be measured"
    BYPASSED = (
        "what it returns does not carry the recurrence: the module keeps its state elsewhere, such "
        "as in an attribute. Return the state from the cell, or mark it with sidecar.hooks.tap"
    )
    IN_LOOP = "it is one part of a loop, whose own site has the verdict"


@dataclass(frozen=True)
class Fit:
    """The decay of one site at one step. docs/diagnosis.md defines the fields."""

    verdict: Verdict = "unknown"
    decay: float | None = None
    horizon: int | None = None
    reached: bool = False
    """Whether the horizon ends within the sequence."""
    truncation: int | None = None
    signals: tuple[str, ...] = ()
    reason: NoVerdictReason | None = None
    peak: float | None = None
    """The curve's greatest value."""
    curve: Floats = field(default_factory=lambda: np.empty(0))
    """The norm at each step back, as a share of the norm at the origin."""

    @property
    def conclusive(self) -> bool:
        """False where this step says nothing of the site, though an earlier one may."""
        return self.reason not in (
            NoVerdictReason.NONFINITE,
            NoVerdictReason.TOO_SHORT,
            NoVerdictReason.TINY_ORIGIN,
        )


def fit_site(recorded: dict[str, Series], reverse: bool) -> Fit:
    """Fits one step of a site, from its `influence` or `reach`, or else from its state."""
    influence, reach, state = (
        {name: rows for name, rows in recorded.items() if group_of(name) == group}
        for group in (Group.INFLUENCE, Group.REACH, Group.STATE)
    )
    if influence:
        return fit_norms(memory_of(pool_by_lag(influence)), tuple(influence), is_bridged=True)
    if not (used := reach or state):
        return Fit(reason=NoVerdictReason.NOT_RECORDED)
    by_lag = reach or _from_origin(state, reverse)
    if isinstance(by_lag, NoVerdictReason):
        fit = Fit(reason=by_lag)
    else:
        kept = carried(by_lag)
        fit = fit_norms(pool_by_lag(kept), tuple(kept))
    if fit.reason is None:
        return fit
    # A NaN spreads to timesteps that no loss enters at, so any other reason may be its doing.
    has_nan = any(rows.nonfinite.any() for rows in used.values())
    return Fit(signals=tuple(used), reason=NoVerdictReason.NONFINITE if has_nan else fit.reason)


def _from_origin(state: dict[str, Series], reverse: bool) -> dict[str, Series] | NoVerdictReason:
    """State gradients with `t` as steps back from the loss, or why that is not their reach."""
    pieces: dict[str, list[Series]] = {}
    for sequence in np.unique(np.concatenate([rows.sequence for rows in state.values()])):
        parts = {name: rows.of_sequence(sequence) for name, rows in state.items()}
        alive = np.concatenate(
            [rows.t[(rows.squares > 0) | (rows.nonfinite > 0)] for rows in parts.values()]
        )
        if not len(alive):
            continue
        origin = alive.min() if reverse else alive.max()
        for name, rows in parts.items():
            if (rows.samples != rows.samples[:1]).any():
                return NoVerdictReason.MIXED_LENGTHS
            if rows.entering[rows.t != origin].any():
                return NoVerdictReason.EARLY_LOSS
            back = rows.t - origin if reverse else origin - rows.t
            pieces.setdefault(name, []).append(replace(rows, t=back)[back >= 0])
    if not pieces:
        return NoVerdictReason.NO_GRADIENT
    return {name: Series.join(found) for name, found in pieces.items()}


def fit_norms(back: NormsByLag, signals: tuple[str, ...], is_bridged: bool = False) -> Fit:
    """The decay, horizon and verdict. `is_bridged`: the norms do not jump where a sample ends."""

    def unknown(reason: NoVerdictReason) -> Fit:
        return Fit(signals=signals, reason=NoVerdictReason.NONFINITE if back.cut_short else reason)

    if len(back.norms) < _SHORTEST:
        return unknown(NoVerdictReason.TOO_SHORT)
    if back.norms[0] == 0:
        return unknown(NoVerdictReason.NO_GRADIENT)
    curve = back.norms if is_bridged else back.curve()
    horizon = int(np.flatnonzero(curve > LEFT)[-1]) + 1
    reached = horizon < len(curve)
    decay = _rate(back, curve, horizon)
    grown = np.flatnonzero(curve >= GROWTH)
    verdict: Verdict
    if decay > EXPLODING or len(grown):
        verdict, window = "exploding", int(grown.min(initial=len(curve)))
    elif back.cut_short:
        return unknown(NoVerdictReason.NONFINITE)
    else:
        verdict = "vanishing" if decay < VANISHING or reached else "stable"
        window = 2 * horizon  # a timestep in the middle of a window sees only half of it
    if back.norms[0] < _TINY and (verdict == "exploding" or not curve[1:].any()):
        return unknown(NoVerdictReason.TINY_ORIGIN)
    if not curve[1:].any() and all(is_output(signal) for signal in signals):
        return unknown(NoVerdictReason.BYPASSED)
    truncation = window if window < len(curve) else None
    peak = float(curve.max())
    return Fit(verdict, decay, horizon, reached, truncation, signals, None, peak, curve)


def _rate(back: NormsByLag, curve: Floats, horizon: int) -> float:
    """The factor per timestep up to the horizon. Beyond it, a curve often falls at another rate."""
    if horizon == len(curve):
        return float(np.exp(back.line(curve)[0]))
    if curve[horizon] == 0 and horizon > 1:  # it was cut off there, and did not decay
        horizon -= 1
    return float(curve[horizon] ** (1 / horizon))


def is_output(signal: str) -> bool:
    """Whether a signal is that of a module which is not built in."""
    return signal.removeprefix("reach.").partition(".")[0] == "output"
