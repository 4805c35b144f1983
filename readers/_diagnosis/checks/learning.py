"""The everyday reasons why a model does not learn: its optimizer, its loss call and its ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sidecar.readers._data.select import select
from sidecar.readers._data.structure import WHOLE_MODEL
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.learning import Check, Learning, has_fixed_targets
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import plain, rounded
from sidecar.terms.causes import Cause
from sidecar.terms.learning import Loss, Names, Parameters
from sidecar.terms.words import counted

_FEWEST_STEPS, _FEWEST_UPDATES, _ENOUGH_UPDATES = 30, 50, 200
_SLOW, _STILL, _USUAL = 1e-4, 1e-6, 1e-2  # of a weight's size, in one update
_LARGE_TARGETS = 5.0

_NOT_UPDATED = {
    "no step": (
        "No optimizer that holds them was seen to step.",
        "Make the optimizer from this very model's parameters, and step it after each backward "
        "pass: `optimizer.step()`.",
    ),
    "left out": (
        "The optimizer does not hold them.",
        "Give them to the optimizer, or freeze them with `requires_grad_(False)` if they are meant "
        "to stay as they are.",
    ),
    "zero rate": ("Their learning rate is 0.", "Raise it, and look at what the scheduler sets."),
    "no effect": (
        "The optimizer steps, but changes nothing.",
        "Call `zero_grad()` before `backward()`, and not between that and `step()`. With a "
        "GradScaler, look for a gradient that is never finite.",
    ),
}
_LOSS_NAMES = {"bce": "binary_cross_entropy_with_logits"}
_LEAKS = {
    "tokens": "Each timestep's target is the token that the model is given at that timestep",
    "values": "Each timestep's target is that timestep's input",
    "last": "Each sample's target is its last input",
}


def check_learning(analysis: Analysis) -> Iterator[Finding]:
    """Runs each rule on each model. A mistake in the loss, which they may share, is named once."""
    all_checks, reported = analysis.learning_checks, set()
    may_be_flat = all(map(has_fixed_targets, all_checks.values()))
    verdicts = {each.model: each for each in analysis.diagnosis.learning}
    for name in sorted(all_checks, key=lambda name: name not in verdicts):
        learning = verdicts.get(name, Learning(name, "unknown"))
        model = _Model(all_checks[name], learning, len(all_checks) > 1, may_be_flat)
        for rule in (*_OF_PARAMETERS, *_OF_LOSS):
            if rule not in reported and (finding := rule(model)) is not None:
                reported |= {rule}.intersection(_OF_LOSS)
                yield finding


def explain_nonfinite_loss(analysis: Analysis, nan: Nonfinite) -> tuple[str, str] | None:
    """A sentence and a fix, where the loss function shows how a finite output can give a NaN."""
    before = [each for each in analysis.learning_checks.get(nan.model, ()) if each.step <= nan.step]
    if nan.source != Cause.LOSS or not before or not (loss := before[-1].seen.loss).is_whole:
        return None
    where = select(model=nan.model, attempt=nan.attempt, step=nan.step, rank=nan.rank)
    values = analysis.source.read("metrics", where, ["loss"])["loss"].drop_null().to_numpy()
    whose = "A sample's" if nan.sample is None else "That sample's"
    if loss.kind == "ctc" and np.isposinf(values).any():
        return (
            f"{whose} label is too long for its frames, so its CTC loss is infinite.",
            "A label needs a frame for each symbol, and one more between equal neighbours. Give "
            "the model more frames, drop such samples, or pass `zero_infinity=True`.",
        )
    if loss.kind in ("regression", "binary") and loss.is_direct and np.isnan(values).any():
        return (
            f"{whose} target is NaN: the loss only compares it with the finite output.",
            "Drop the samples whose target is missing, or fill the gaps, before the loss.",
        )
    return None


@dataclass(frozen=True)
class _Model:
    """One model's learning checks, as the rules below read them."""

    all_checks: list[Check]
    learning: Learning
    is_one_of_several: bool
    has_fixed_targets: bool
    """True only if every model of the run has them: a critic's loss need not fall either."""

    @cached_property
    def checks(self) -> list[Check]:
        """The checks of the lowest rank."""
        lowest = min(check.rank for check in self.all_checks)
        return [check for check in self.all_checks if check.rank == lowest]

    @property
    def parameters(self) -> Parameters:
        return self.checks[-1].seen.parameters

    @property
    def losses(self) -> list[Loss]:
        return [check.seen.loss for check in self.checks]

    @property
    def steps(self) -> int:
        return self.checks[-1].step - self.checks[0].step

    @property
    def speeds(self) -> list[tuple[int, float]]:
        """By step: the share of their size by which an update moved the weights."""
        per_update = self.steps / (self.checks[-1].seen.update or self.steps or 1)
        pairs = ((check.step, check.seen.parameters.speed) for check in self.checks)
        return [(step, speed * per_update) for step, speed in pairs if speed is not None]

    @property
    def label(self) -> str:
        return plain(self.learning.model) if self.is_one_of_several else "the model"

    def names(self, names: Names) -> str:
        listed = ", ".join(map(self._name, names.first))
        if more := names.count - len(names.first):
            listed += f" and {more} more"
        return (
            f"{listed} of {self.label}"
            if self.is_one_of_several and listed != self.label
            else listed
        )

    def _name(self, path: str) -> str:
        if path in WHOLE_MODEL:
            return self.label
        return f"layer {plain(path)}" if path.isdigit() else plain(path)

    def warn(self, code: str, text: str, fix: str, **evidence: Any) -> Finding:
        step = evidence.pop("step", self.checks[-1].step)
        return Finding("warning", text, code, fix, self.learning.model, None, step, evidence)


def _not_updated(model: _Model) -> Finding | None:
    names, why = model.parameters.never_updated, model.parameters.never_updated_why
    is_rounded_away = why == "no effect" and (model.parameters.rate or 1) < _STILL
    if why is None or model.steps < _FEWEST_STEPS or is_rounded_away:
        return None
    cause, fix = _NOT_UPDATED[why]
    text = (
        f"These parameters get gradients, and have not changed in {counted(model.steps, 'step')}: "
        f"{model.names(names)}. {cause}"
    )
    return model.warn("not_updated", text, fix, names=names.first, count=names.count, why=why)


def _no_gradient(model: _Model) -> Finding | None:
    seen = model.parameters
    names, what = seen.no_gradient, "run and are optimised, but get no gradient"
    fix = (
        "Look between them and the loss for `.detach()`, `.data`, `.item()`, `torch.tensor(...)`, "
        "argmax or a comparison. If the loss is not meant to train them, freeze them."
    )
    if seen.only_zeros:
        if model.losses[-1].value == 0:  # a margin loss that is satisfied
            return None
        what = "run and are optimised, but their gradient is exactly zero"
        fix = (
            "Look between them and the loss for an operation that is flat there: round, sign, a "
            "clamp, units that never fire, weights of zero, or a softmax over one element."
        )
    if not names.count and model.learning.verdict == "flat":
        names, what = seen.idle, "are optimised, but have never run with gradients on"
        fix = "Call them outside `torch.no_grad()`, or freeze them if that is meant."
    if not names.count:
        return None
    text = f"These modules {what}: {model.names(names)}."
    if seen.reached is not None:
        reached = model.names(Names([seen.reached], 1))
        text += f" The gradient gets as far back as {reached}, and stops there."
    return model.warn("no_gradient", text, fix, names=names.first, reached=seen.reached)


def _not_cleared(model: _Model) -> Finding | None:
    if not (names := model.parameters.not_cleared).count:
        return None
    text = (
        "Gradients are not cleared between optimizer steps, so each update uses the earlier "
        f"gradients too: {model.names(names)}."
    )
    fix = "After each step, for every optimizer, call: `optimizer.zero_grad()`."
    return model.warn("gradients_not_cleared", text, fix, names=names.first)


def _rate_low(model: _Model) -> Finding | None:
    checks, learning = model.checks, model.learning
    rates = [rate for check in checks if (rate := check.seen.parameters.rate) is not None]
    is_warming_up = len(rates) > 1 and rates[-1] > rates[-2]
    if learning.verdict == "learns" or learning.updates < _FEWEST_UPDATES or is_warming_up:
        return None
    if not (model.has_fixed_targets and rates and checks[-1].seen.update):
        return None
    speeds = model.speeds
    fastest = max((speed for _, speed in speeds), default=math.inf)
    moving = [step for step, speed in speeds if speed > _STILL]
    text = f"The learning rate of {model.label} is too low, at {rates[-1]:.2g}: "
    if fastest < _SLOW:
        text += f"an update moves the weights by {fastest:.0e} of their size or less."
        better = rates[-1] * _USUAL / fastest if fastest and rates[-1] else 1e-3
        better = 10 ** math.floor(math.log10(min(better, 1)))
        fix = f"Try: `for group in optimizer.param_groups: group['lr'] = {better:g}`."
        return model.warn(
            "learning_rate_low", text, fix, rate=rates[-1], speed=fastest, step=checks[0].step
        )
    if moving and moving[-1] - checks[0].step < model.steps / 2 and rates[-1] < _STILL:
        text += f"the weights have hardly moved since step {moving[-1]}."
        fix = "Step the scheduler less often: one that counts epochs is stepped once in each."
        return model.warn("learning_rate_low", text, fix, rate=rates[-1], step=moving[-1])
    return None


def _ranks_diverge(model: _Model) -> Finding | None:
    by_step: dict[tuple[int, int], list[Parameters]] = {}
    for check in model.all_checks:
        if check.seen.parameters.checksums:
            by_step.setdefault((check.step, check.seen.update), []).append(check.seen.parameters)
    shared = {step: ranks for (step, _), ranks in by_step.items() if len(ranks) > 1}
    gaps = [
        max(math.dist(each.checksums or (), ranks[0].checksums or ()) for each in ranks)
        for ranks in shared.values()
    ]
    if len(gaps) < 3 or gaps[0] or not all(gaps[-2:]):  # shards and ensembles differ from the start
        return None
    last = list(shared.values())[-1]
    is_sweep = len({each.rate for each in last}) > 1 and not last[0].has_ddp
    # Ranks that average their weights now and then come closer again, or get no further apart.
    has_shrunk = (np.array(gaps) < np.maximum.accumulate(gaps) / 3).any()
    if is_sweep or has_shrunk or gaps[-1] < 1.5 * next(filter(None, gaps)):
        return None
    step = next(step for step, gap in zip(shared, gaps, strict=True) if gap)
    text = (
        f"The ranks began with the same weights of {model.label}. From step {step} on, they differ."
    )
    fix = (
        "Wrap the model in DistributedDataParallel and call the wrapper, not its `.module`. Leave "
        "`no_sync()` for the last pass of each update, and step the scheduler on every rank."
    )
    return model.warn("ranks_diverge", text, fix, step=step)


def _broadcast(model: _Model) -> Finding | None:
    shapes = [loss.broadcast for loss in model.losses if loss.broadcast]
    if 2 * len(shapes) <= len(model.losses):
        return None
    own, full = shapes[-1]
    text = (
        f"The loss broadcasts a prediction of shape {own} and its target to {full}. So it compares "
        "each prediction with every target, and a constant does best."
    )
    fix = "Give both one shape: `target = target.reshape(prediction.shape)`."
    return model.warn("loss_broadcast", text, fix, prediction=own, broadcast=full)


def _double_softmax(model: _Model) -> Finding | None:
    if (found := model.losses[-1].probabilities) is None:
        return None
    activation, function = plain(found[0]), plain(_LOSS_NAMES.get(found[1], found[1]))
    wants, fix = "logits", f"Remove the {activation} before the loss, which applies its own."
    if function == "nll_loss":
        wants, fix = "log-probabilities", "Use log_softmax in place of the softmax."
    text = f"{function} expects {wants}, and gets probabilities from a {activation}."
    return model.warn("double_softmax", text, fix, activation=activation, loss=function)


def _leak(model: _Model) -> Finding | None:
    if (leak := model.losses[0].leak) is None:
        return None
    text = f"{_LEAKS[leak]}, so the model learns to copy, and its low loss means nothing."
    fix = "Take the targets from after the inputs: `x, y = data[:-1], data[1:]`."
    return model.warn("targets_leak", text, fix, step=model.checks[0].step)


def _unscaled(model: _Model) -> Finding | None:
    second_half = model.losses[len(model.losses) // 2 :]
    losses = [loss for loss in second_half if loss.kind == "regression" and loss.target_size]
    if not losses or model.learning.updates < _FEWEST_UPDATES:
        return None
    target = float(np.median([loss.target_size or 0 for loss in losses]))
    first, now = model.losses[0].prediction_size or 0, losses[-1].prediction_size or 0
    verdict, updates = model.learning.verdict, model.learning.updates
    # A healthy run is as far off at first, so go by how fast the predictions have grown.
    is_far = verdict != "learns" and target > max(_LARGE_TARGETS, now * 3, now * 1000 / updates)
    has_only_the_mean = verdict == "flat" and target > 50 * max(first, 1)
    is_out_of_range = losses[-1].is_bounded and target > 1.5
    if not (is_far or is_out_of_range or (has_only_the_mean and updates >= _ENOUGH_UPDATES)):
        return None
    text = (
        f"The targets are of size {rounded(target)}, far from what the model can soon predict. "
        f"After {counted(updates, 'update')} its predictions are of size {rounded(now)}."
    )
    if is_out_of_range:
        text += " They come out of a sigmoid or a tanh, which never exceeds 1."
    fix = (
        "Standardise the targets with the training set's mean and deviation, and the inputs too if "
        "they are as large: `y = (y - y.mean()) / y.std()`."
    )
    return model.warn("targets_unscaled", text, fix, target_size=target, prediction_size=now)


def _mixed(model: _Model) -> Finding | None:
    if (operation := model.losses[0].mixed_by) is None:
        return None
    text = f"One sample's output depends on other samples' inputs, through {plain(operation)}."
    fix = "Look at which axis holds the samples there: at `dim` and `batch_first`."
    if "reshape" in operation:
        fix = "`view` and `reshape` do not swap axes. Use: `x = x.transpose(0, 1)`."
    return model.warn("samples_mixed", text, fix, operation=operation, step=model.checks[0].step)


def _state_cut(model: _Model) -> Finding | None:
    if (path := model.losses[0].state_cut_at) is None:
        return None
    text = (
        f"{model.names(Names([path], 1))} is called at every timestep, and the state in its input "
        "has no gradient. So nothing is learnt through time."
    )
    fix = (
        "Pass the state on as it is computed, with no `.detach()` or `.data` inside the loop. "
        "Detach it only after a backward pass."
    )
    return model.warn("state_not_passed", text, fix, layer=path, given="detached")


def _not_learning(model: _Model) -> Finding | None:
    learning = model.learning
    is_stuck = learning.verdict == "flat" and learning.updates >= _ENOUGH_UPDATES
    if not (is_stuck and model.has_fixed_targets):
        return None
    text = (
        f"After {counted(learning.updates, 'update')}, {model.label} does not learn. Its loss is "
        f"{learning.recent_loss:.3g} and not falling"
    )
    if learning.baseline is None:
        text += f"; it began at {learning.first_loss:.3g}."
    else:
        text += f"; a constant prediction would get {learning.baseline:.3g}."
    fix = (
        "No cause was found. Check that inputs and targets are still paired after shuffling, and "
        "that the model can fit one small batch."
    )
    if max((speed for _, speed in model.speeds), default=1) < 10 * _SLOW:
        fix += " Its updates are small, so try a learning rate ten times higher too."
    evidence = {"baseline": learning.baseline, "loss": learning.recent_loss}
    return model.warn("not_learning", text, fix, **evidence)


_OF_PARAMETERS = (_not_updated, _no_gradient, _not_cleared, _ranks_diverge, _state_cut)
_OF_LOSS = (_broadcast, _double_softmax, _leak, _unscaled, _mixed, _rate_low, _not_learning)
