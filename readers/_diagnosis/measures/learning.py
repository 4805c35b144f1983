"""Judges whether a model learns, from its loss.

The recent loss is compared with the baseline, which is the loss of the best constant prediction. If
there is no baseline, it is compared with the loss early in the run.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from sidecar.readers._data.events import events_of_kind
from sidecar.readers._data.select import Integers, Where, select
from sidecar.readers._data.series import Floats
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import Timeline, unpack_step
from sidecar.terms.events import EventKind
from sidecar.terms.learning import LearningCheck, Loss

Verdict = Literal["learns", "improving", "flat", "unknown"]

_MOST_POINTS = 2000
_FEWEST_STEPS = 12
_EARLY_END = 60  # steps
_BEATS, _EQUALS = 0.97, 0.99  # the loss as a fraction of the baseline
_FALLEN, _GONE = 0.8, 0.1  # the loss as a fraction of the early loss, and of the first loss


@dataclass(frozen=True)
class Learning:
    """One model's entry in `Diagnosis.learning`. Losses are of one pass, as in `metrics`."""

    model: str
    verdict: Verdict
    """`improving`: the loss is falling, but not yet low enough. `flat`: it has not fallen."""
    reason: str | None = None
    """Why the verdict is unknown."""
    baseline: float | None = None
    """The loss of the best constant prediction."""
    first_loss: float | None = None
    recent_loss: float | None = None
    updates: int = 0
    """The number of optimizer steps, or of backward passes if no optimizer was seen."""


class Check(NamedTuple):
    """A `learning` event: what one rank saw of the loss and the parameters at one step."""

    attempt: int
    step: int
    rank: int
    seen: LearningCheck


def read_checks(source: Source, where: Where) -> dict[str, list[Check]]:
    """By model, the checks of its last attempt, in order of steps."""
    found: dict[str, list[Check]] = {}
    for event in events_of_kind(source, where, EventKind.LEARNING):
        if not source.shows(event.step):
            continue
        try:
            seen = msgspec.convert(event.detail, LearningCheck)
        except msgspec.ValidationError:  # skip a malformed event
            continue
        check = Check(event.attempt or 0, event.step or 0, event.rank or 0, seen)
        found.setdefault(str(event.detail["model"]), []).append(check)
    for checks in found.values():
        checks.sort(key=lambda check: check[:3])
        checks[:] = [check for check in checks if check.attempt == checks[-1].attempt]
    return found


def has_fixed_targets(checks: list[Check]) -> bool:
    """Whether the loss only compares predictions with data. A GAN's or a policy's need not fall."""
    losses = [check.seen.loss for check in checks if check.seen.loss.value is not None]
    return bool(losses) and all(loss.is_whole for loss in losses) and not is_adversarial(checks)


def is_adversarial(checks: list[Check]) -> bool:
    """Whether the targets are nearly always all ones, as a GAN's generator's are."""
    return sum(check.seen.loss.targets_are_ones for check in checks) > 0.8 * len(checks)


class _Mean(NamedTuple):
    value: float
    error: float
    """Twice the standard error."""

    @classmethod
    def of(cls, values: Floats) -> "_Mean":
        error = 2 * values.std(ddof=1) / len(values) ** 0.5 if len(values) > 1 else np.inf
        return cls(float(values.mean()), float(error))

    def is_below(self, other: "_Mean", share: float) -> bool:
        """Whether this mean is below `share` times the other, by more than their errors."""
        margin = (1 - share) * abs(other.value) + float(np.hypot(self.error, other.error))
        return self.value < other.value - margin


def judge_learning(timeline: Timeline, checks: list[Check], in_gan: bool) -> Learning:
    """Decides whether one model learns. `in_gan`: some model of the run is adversarial."""
    model = timeline.model
    attempt, end = max([*map(unpack_step, timeline.stored[-1:]), *(c[:2] for c in checks), (0, 0)])
    start = checks[0].step if checks else 0
    stride = 1 + (end - start) // _MOST_POINTS | 1  # odd, so as not to skip alternate micro-batches
    losses, updates = _read(timeline, attempt, range(start, 2 * end + 100, stride))
    if not len(losses):
        return Learning(model, "unknown", "no loss was recorded")
    if not np.isfinite(losses[-1]):
        return Learning(model, "unknown", "the loss is not finite", updates=updates)
    losses = losses[np.isfinite(losses)]
    count, updates = len(losses), updates or stride * len(losses)
    recent = _Mean.of(losses[-max(count // 6, 3) :])
    baseline, share = (None, None) if in_gan else _baseline(checks)
    known = baseline and baseline.value, float(losses[0]), recent.value, updates
    if in_gan:
        return Learning(model, "unknown", "an adversarial loss does not show learning", *known)
    if count < _FEWEST_STEPS:
        return Learning(model, "unknown", "there are too few steps to see it learn", *known)

    opening = _read(timeline, attempt, range(start, start + _EARLY_END))[0]
    opening = np.r_[opening[np.isfinite(opening)], losses[: 2 * (len(opening) < 2)]]
    # Skip the first steps: even a model that learns only the targets' mean improves in them.
    early = _Mean.of(opening[len(opening) // 6 : max(len(opening) // 6 + 2, count * stride // 4)])
    first = _Mean(float(opening[:2].mean()), 0.0)
    if baseline is not None and share is not None:
        was_ahead = share.value < min(_BEATS, 1 - share.error)  # at the last checks
        has_relapsed = baseline.is_below(recent, 1)
        learns = recent.is_below(baseline, _BEATS) or (was_ahead and not has_relapsed)
        is_level = share.value > _EQUALS and share.value - share.error > 0.9
    else:
        is_gone = recent.value >= 0 and first.value > 0 and recent.is_below(first, _GONE)
        learns = recent.is_below(early, _FALLEN) or (is_gone and recent.is_below(early, 1))
        is_level = recent.value > _FALLEN * first.value and not attempt
    if learns:
        return Learning(model, "learns", None, *known)
    if recent.is_below(_Mean.of(losses[count // 2 : 3 * count // 4]), 0.99):
        return Learning(model, "improving", None, *known)
    if is_level and has_fixed_targets(checks):
        return Learning(model, "flat", None, *known)
    reason = "the loss has not clearly " + (
        "beaten a constant prediction" if baseline else "fallen"
    )
    return Learning(model, "unknown", reason, *known)


def _read(timeline: Timeline, attempt: int, steps: range) -> tuple[Floats, int]:
    """The loss at some steps, as a mean over the ranks, and the updates before the last."""
    where = select(model=timeline.model, attempt=attempt) | {"step": Integers(steps)}
    rows = timeline.source.read("metrics", where, ["step", "update", "loss"]).drop_null()
    means = rows.group_by("step").aggregate([("loss", "mean")]).sort_by("step")
    return means["loss_mean"].to_numpy(), int(rows["update"].to_numpy().max(initial=0))


def _baseline(checks: list[Check]) -> tuple[_Mean, _Mean] | tuple[None, None]:
    """Returns the baseline of recent checks, and their ratio of loss to baseline."""
    scored = [check for check in checks if _has_baseline(check.seen.loss)]
    if 2 * len(scored) <= len(checks):
        return None, None
    half = (scored[0].step + scored[-1].step) / 2
    count = max(sum(check.step >= half for check in scored), 3)
    losses = [check.seen.loss for check in scored[-count:]]
    values, parts, bases = np.array([(x.value, x.part, x.baseline) for x in losses], float).T
    if not (values.sum() > 0 and parts.sum() > 0 and bases.sum() > 0):
        return None, None
    share = parts.sum() / bases.sum()
    error = _Mean.of((parts - share * bases) / bases.mean()).error
    if losses[-1].has_square_root:
        baselines = values * np.sqrt(bases / np.maximum(parts, 1e-300))
    elif losses[-1].is_sampled:
        baselines = bases * values.sum() / parts.sum()
    else:  # any other terms stay as they are
        baselines = values - parts + bases
    return _Mean.of(baselines), _Mean(float(share), error)


def _has_baseline(loss: Loss) -> bool:
    return None not in (loss.value, loss.part, loss.baseline)
