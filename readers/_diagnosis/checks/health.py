"""Findings on exploding, vanishing and stuck sites. docs/findings.md states the thresholds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sidecar.readers._diagnosis import fixes
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import fit_check
from sidecar.readers._diagnosis.measures.decay import GROWTH
from sidecar.readers._diagnosis.measures.dependence import (
    FEWEST_TESTS,
    OUT_OF_REACH,
    Dependence,
    find_unreached,
)
from sidecar.readers._diagnosis.measures.health import read_measurements
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.measures.trends import LossTrend, find_onset, loss_trend
from sidecar.readers._diagnosis.result import Finding, Level
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, rounded
from sidecar.terms.health import Measured
from sidecar.terms.signals import is_hypothetical
from sidecar.terms.words import counted, shortlist

_GROWTH_IF_LEARNING = 1000.0
_STABLE = 10.0  # a growth under this at the first check did not come from the initial weights
DEAD = 0.9
_HALF_SATURATED, SATURATED, _ALL_SATURATED = 0.5, 0.8, 0.95
_FROM_THE_START = 0.5  # of those that are stuck now were so at the first check
_STILL_LIVE = 0.1  # of the gradient is left where a window ends
_LARGE_INPUTS = 3.0
_RATE_JUMP, _NORM_JUMP = 2.0, 5.0
_FEWEST_CHECKS = 3  # for a window: one check's horizon is noisy
_LITTLE_PROGRESS = 0.5  # of the first loss is left


def check_health(analysis: Analysis) -> Iterator[Finding]:
    """One finding for each cause and module."""
    for model, sites in analysis.sites_by_model.items():
        most_checked = max(sites, key=lambda site: len(site.health.checked))
        checked = most_checked.health.checked
        loss = loss_trend(most_checked) if len(checked) > 1 else None
        by_site = [_SiteChecks(analysis, site, loss) for site in sites]
        latest = checked[-FEWEST_TESTS:].tolist()
        if not by_site[0].makes_progress and (silent := _never_fires(analysis, sites, latest)):
            yield silent
            continue
        found = [each.stuck_or_exploding() for each in by_site]
        if not any(found):  # those would make the gradient vanish too, and have another fix
            found = [each.out_of_reach() for each in by_site]
        if not any(found):
            yield from _window(analysis, sites)
        # The layers of a module share their fix, and all modules of a model share their window.
        by_module: dict[tuple[str | None, str], list[Finding]] = {}
        for site, finding in zip(sites, found, strict=True):
            if finding is not None:
                path = "" if finding.code == "truncated" else site.structure.path
                by_module.setdefault((finding.code, path), []).append(finding)
        for (code, _), alike in list(by_module.items())[:MAX_LISTED]:
            first = max(alike, key=lambda each: each.evidence["lag"] if code == "truncated" else 0)
            yield replace(
                first, evidence={**first.evidence, "sites": [each.site for each in alike]}
            )
        if (rest := len(by_module) - MAX_LISTED) > 0:
            text = f"Findings like these hold for {counted(rest, 'more module')}."
            yield Finding("note", text, "more", model=model)


def _window(analysis: Analysis, sites: list[SiteAnalysis]) -> Iterator[Finding]:
    """One range of windows for a model, from its longest horizon at each of the last checks."""
    longest: dict[int, tuple[int, bool]] = {}
    for site in sites:
        for check in site.health.recent(Measured.REACH) if site.shows_recurrence else ():
            if (fit := fit_check(check)).horizon is not None:
                own = fit.horizon, not fit.reached
                longest[check.attempt_step] = max(own, longest.get(check.attempt_step, own))
    if len(longest) < _FEWEST_CHECKS:
        return
    model, window = sites[0].model, max(site.shape.timesteps for site in sites)
    whose = plain(model) if analysis.naming.shows_model else "the model"
    ordered = sorted(longest.values())
    (least, _), (usual, spans_window), (most, is_bound) = (
        ordered[k] for k in (0, len(ordered) // 2, -1)
    )
    low, high = 2 * usual, 2 * most  # a timestep in the middle of a window sees only half of it
    text = f"A window of {_between(low, high)} timesteps would suit {whose}, which has {window:,}."
    if spans_window:
        low, high = window, max(high, window)
        text = f"Do not shorten the window of {whose}: its gradient spans all {window:,} timesteps."
    text += f" In the last {len(ordered)} checks its longest horizon was {_between(least, most)}"
    evidence = {"low": low, "high": high, "window": window, "sites": [site.name for site in sites]}
    yield Finding(
        "note", text + ("+." if is_bound else "."), "window", model=model, evidence=evidence
    )


def _between(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


@dataclass(frozen=True)
class _SiteChecks:
    """The tests of one site's health. Each gives a finding, or None."""

    analysis: Analysis
    site: SiteAnalysis
    loss: LossTrend | None

    @property
    def _fixes(self) -> fixes.ModuleFixes:
        return fixes.ModuleFixes(self.site, self.analysis.sites_by_model[self.site.model])

    @property
    def makes_progress(self) -> bool:
        return self.loss is not None and self.loss.left < _LITTLE_PROGRESS

    @property
    def _is_learning(self) -> bool:
        return self.loss is not None and self.loss.is_learning

    def _finding(self, level: Level, code: str, text: str, fix: str | None, **more: Any) -> Finding:
        site = self.site
        evidence = {**more, "checks": len(site.health.recent(Measured.WINDOW))}
        if self.loss is not None:
            evidence |= {"first_loss": self.loss.start, "recent_loss": self.loss.recent}
        text, step = f"{self.analysis.label(site)} {text}", more.get("began", site.last_check)
        return Finding(level, text, code, fix, site.model, site.name, step, evidence)

    def _when_it_began(self, measure: Measured, limit: float) -> tuple[str, str, dict[str, Any]]:
        """Sentences on when a measure passed a limit, the fix, and the evidence."""
        analysis, model = self.analysis, self.site.model
        onset = find_onset(analysis.source, self.site, measure, limit)
        last = analysis.naming.step(onset.attempt, onset.last)
        text = f" It began at {last}."
        if onset.first < onset.last:
            text = f" It began between step {onset.first} and {last}."
        all_checks = analysis.learning_checks.get(model, [])
        checks = [each for each in all_checks if each.seen.parameters.rate]
        before = [each.seen.parameters for each in checks if each.step <= onset.first][-1:]
        after = [each.seen.parameters for each in checks if each.step > onset.last][:1]
        rates = [each.rate or 0.0 for each in before + after]
        # Only SGD's step grows with the gradient. There, clipping beats a far lower rate.
        fix, is_sgd = fixes.LOWER_RATE, any(each.optimizer == "SGD" for each in after)
        if len(rates) == 2 and rates[1] >= _RATE_JUMP * rates[0]:
            text += f" The learning rate rose from {rates[0]:.2g} to {rates[1]:.2g} around then."
            fix = fixes.keep_rate(rates[0])
        elif is_sgd and onset.norm_ratio >= _NORM_JUMP and not fixes.is_clipped(analysis, model):
            text += f" The gradient's norm rose {rounded(onset.norm_ratio)} times."
            fix = fixes.clip(analysis, model, onset.usual_norm)
        return text, fix, {"began": onset.first, "began_by": onset.last}

    def stuck_or_exploding(self) -> Finding | None:
        """`exploding`, `dead`, `saturated` or `learning_rate`, whichever came first.

        Recurrent weights that explode from the start also saturate the gates.
        """
        stuck = self._dead() or self._saturated(SATURATED)
        if not self.site.shows_recurrence:
            return stuck
        first_peak, peak = self.site.health.at_first(Measured.REACH), self.site.peak
        limit = _GROWTH_IF_LEARNING if self.makes_progress else GROWTH
        if first_peak is not None and first_peak >= limit:
            if stuck or peak is None or peak >= limit:
                return self._exploding(max(first_peak, peak or 0), first_peak)
        elif stuck is None and peak is not None and peak >= limit:
            return self._exploding(peak, first_peak)
        return stuck

    def _exploding(self, peak: float, first_peak: float | None) -> Finding:
        """A fault, or a warning where rules already bound the gradient."""
        peak = min(peak, 1e36)
        growth = f"its gradient grows {rounded(peak)} times on its way back"
        fix, began = self._fixes.smaller_recurrence(), ""
        when: dict[str, Any] = {}
        if first_peak is not None and first_peak < _STABLE:
            growth += ", which it did not at the first check"
            began, fix, when = self._when_it_began(Measured.REACH, GROWTH)
        level: Level = "warning"
        if all(each.site != self.site.name for each in self.site.stats.clipped()):
            level, text = "fault", f"explodes: {growth}."
        elif any(map(is_hypothetical, self.site.latest.fit.signals)):  # reach ignores rules
            text = f"would explode without its rules: {growth}."
        else:
            text = f"explodes despite its rules: {growth}."
        return self._finding(
            level, "exploding", text + began, fix, peak=peak, first_peak=first_peak, **when
        )

    def _dead(self) -> Finding | None:
        share, first = self.site.health.now(Measured.DEAD), self.site.health.at_first(Measured.DEAD)
        if share is None or share < DEAD:
            return None
        text = f"is dead: {share:.0%} of its ReLUs never fire, so no gradient passes them."
        fix = self._fixes.zero_biases()
        when: dict[str, Any] = {}
        if first is not None and first < _FROM_THE_START * share:
            if self.makes_progress:
                return None
            began, fix, when = self._when_it_began(Measured.DEAD, (first + share) / 2)
            text += f" At the first check it was {first:.0%}, so training did it.{began}"
        return self._finding("warning", "dead", text, fix, dead=share, first_dead=first, **when)

    def _saturated(self, limit: float) -> Finding | None:
        """`saturated` or `learning_rate`, if at least the share `limit` of the gates is stuck."""
        health = self.site.health
        share, first = health.now(Measured.SATURATED), health.at_first(Measured.SATURATED)
        if share is None or share < limit:
            return None
        size = health.at_first(Measured.INPUT_SIZE)
        evidence = {"saturated": share, "first_saturated": first, "input_size": size}
        stuck = f"{share:.0%} of its gates are stuck where their slope is under 1% of its maximum"
        if first is not None and first < _FROM_THE_START * share:
            # A model that has learnt a crisp rule saturates too, but keeps some gates free.
            if self.makes_progress and (share < _ALL_SATURATED or self._is_learning):
                return None
            text = f"was driven into saturation by training: {stuck}, against {first:.0%} at first."
            began, fix, when = self._when_it_began(Measured.SATURATED, (first + share) / 2)
            return self._finding("warning", "learning_rate", text + began, fix, **evidence, **when)
        text = f"is saturated: {stuck}, and most were from the start."
        fix = self._fixes.smaller_weights()
        if size is not None and size >= _LARGE_INPUTS:
            text += f" Its inputs have a size of {rounded(size)}."
            fix = fixes.NORMALISE
        return self._finding("warning", "saturated", text, fix, **evidence)

    def _cut_off(self) -> Finding | None:
        """`truncated`, where a detach keeps a live gradient from a step's earlier timesteps."""
        health = self.site.health
        window, lost = round(health.now(Measured.WINDOW) or 0), health.values(Measured.CUT_OFF)
        if len(lost) < FEWEST_TESTS or not 1 < window <= len(health.reach):
            return None
        left, before = float(health.reach[window - 1]), round(float(np.median(lost)))
        if left < _STILL_LIVE:
            return None
        text = (
            f"has too short a window: its state is detached {counted(window, 'timestep')} before "
            f"the end, where {rounded(left)} of the gradient is still left. The {before:,} "
            "timesteps before that get none."
        )
        evidence = {"lag": window, "window": window, "cut_off": before, "reach": left}
        if self._is_learning:
            text += " Its loss is still falling or nearly gone, so that may not matter."
            return self._finding("note", "memory", text, None, **evidence)
        fix = _longer_window(window + before)
        return self._finding("warning", "truncated", text, fix, **evidence)

    def out_of_reach(self) -> Finding | None:
        """`vanishing`, `underflow` or `truncated`. Only a note while the model learns anyway."""
        if not self.site.shows_recurrence:
            return self._cut_off()
        others = [each.health for each in self.analysis.sites_by_model[self.site.model]]
        ranks = max(self.analysis.diagnosis.world_size, 1)
        if (found := find_unreached(self.site.health, others, ranks)) is None:
            return self._cut_off()
        dependence, window = found.dependence, found.window
        evidence: dict[str, Any] = {
            "measure": dependence.measure.value,
            "lag": dependence.lag,
            "window": window,
            "dependence": dependence.strength,
            "near_dependence": found.near,
            "z": dependence.z,
            "tests": dependence.tests,
            "reach": found.reach,
        }
        if self._is_learning:
            text = (
                f"has an error that depends on {_inputs(dependence)}, out of its gradient's reach. "
                "Its loss is still falling or nearly gone, so that may not matter."
            )
            return self._finding("note", "memory", text, None, **evidence)
        depends = f"its remaining error depends on {_inputs(dependence)}"
        if dependence.is_before_window:
            text = (
                f"has too short a window: {depends}, but backpropagation stops after "
                f"{counted(window, 'timestep')}."
            )
            longer = 2 * dependence.lag
            fix = _longer_window(longer)
            if found.reach is not None and found.reach < OUT_OF_REACH:
                fix += " " + self._fixes.longer_memory(longer)
            return self._finding("warning", "truncated", text, fix, **evidence)
        if stuck := self._saturated(_HALF_SATURATED):  # enough to explain why nothing arrives
            return stuck
        fix = self._fixes.longer_memory(max(min(window, 4 * dependence.lag), 2))
        if dependence.measure is Measured.TAIL:
            fix += " " + fixes.PATIENCE
        if found.reach == 0 and self.site.health.now(Measured.FLOAT16):
            last = int(self.site.health.reach[: dependence.lag + 1].nonzero()[0].max(initial=0))
            text = (
                f"loses its gradient to float16: {depends}, but the gradient rounds to zero after "
                f"{counted(last, 'timestep')}."
            )
            fix = f"{fixes.WIDER_RANGE} {fix}"
            return self._finding("warning", "underflow", text, fix, **evidence, last_lag=last)
        share = f"only {found.reach:.0e}" if found.reach else "none"
        text = f"cannot learn what it needs: {depends}, where {share} of its gradient arrives."
        return self._finding("warning", "vanishing", text, fix, **evidence)


def _never_fires(
    analysis: Analysis, sites: list[SiteAnalysis], checks: list[int]
) -> Finding | None:
    """`dead`, for the first module that gave only zeros at these checks. It need not be a site."""
    if len(checks) < FEWEST_TESTS or all(site.health.recent(Measured.GATES) for site in sites):
        return None
    model, orders = sites[0].model, defaultdict(list)
    for found in read_measurements(sites[0].timeline, checks, [Measured.SILENT]):
        orders[found.site].append(found.values[0])
    silent = [path for path, each in orders.items() if np.count_nonzero(each) == len(checks)]
    if not silent or any((site.health.now(Measured.DEAD) or 0) >= DEAD for site in sites):
        return None  # dead ReLUs have another fix
    silent.sort(key=lambda path: orders[path][-1])
    first, *later = (analysis.naming.site(model, path) for path in silent)
    text = f"Module {first} never fires: its output is zero for every sample and timestep."
    if later:
        text += f" It is the first that does not, before {shortlist(later, MAX_LISTED)}."
    fix = (
        "Give its neurons larger inputs: put a batch normalisation before each layer of them, "
        "start with larger weights, or lower their threshold."
    )
    evidence = {"sites": silent}
    return Finding("warning", text, "dead", fix, model, silent[0], sites[0].last_check, evidence)


def _longer_window(timesteps: int) -> str:
    return f"Backpropagate through at least {timesteps:,} timesteps before you detach the state."


def _inputs(dependence: Dependence) -> str:
    back = counted(dependence.lag, "timestep")
    if dependence.measure is Measured.TAIL:
        return f"inputs at least {back} back"
    if dependence.measure is Measured.FIRST:
        return f"its first input, about {back} back"
    return f"the input {back} back"
