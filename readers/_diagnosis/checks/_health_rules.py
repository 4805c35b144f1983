"""The rules that tell a sick site from a healthy one. docs/findings.md states their thresholds."""

from dataclasses import dataclass
from typing import Any

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import _health_fixes as fixes
from sidecar.readers._diagnosis.finding import Finding, Level
from sidecar.readers._diagnosis.measures.dependence import OUT_OF_REACH, Blame, blame
from sidecar.readers._diagnosis.measures.loss_trend import LossTrend
from sidecar.readers._diagnosis.measures.site_health import SiteHealth
from sidecar.readers._diagnosis.wording import rounded
from sidecar.terms.health import Measured
from sidecar.terms.signals import is_hypothetical
from sidecar.terms.words import counted

_EXPLODES, _EXPLODES_IF_STALLED = 1000.0, 100.0
_STABLE = 10.0  # a growth under this at the first check did not come from the initial weights
_DEAD = 0.9
_HALF_SATURATED, _SATURATED, _ALL_SATURATED = 0.5, 0.8, 0.95
_FROM_THE_START = 0.5  # of those that are stuck now were so at the first check
_LARGE_INPUTS = 3.0
_LITTLE_PROGRESS = 0.5  # of the first loss is left


@dataclass(frozen=True)
class Judge:
    """The rules, for one site."""

    analysis: Analysis
    site: SiteHealth
    model_sites: list[SiteHealth]
    loss: LossTrend | None

    @property
    def _fixes(self) -> fixes.Fixes:
        return fixes.Fixes(self.site, self.model_sites)

    @property
    def _makes_progress(self) -> bool:
        return self.loss is not None and self.loss.left < _LITTLE_PROGRESS

    @property
    def _is_learning(self) -> bool:
        return self.loss is not None and self.loss.is_learning

    def _finding(self, level: Level, code: str, text: str, fix: str | None, **more: Any) -> Finding:
        site = self.site
        evidence = {**more, "checks": len(site.checks(Measured.WINDOW))}
        if self.loss is not None:
            evidence |= {"first_loss": self.loss.start, "recent_loss": self.loss.recent}
        text = f"{self.analysis.naming.site(site.model, site.name)} {text}"
        return Finding(level, text, code, fix, site.model, site.name, site.step, evidence)

    def stuck_or_exploding(self) -> Finding | None:
        """The earliest cause. Recurrent weights that explode at first also saturate the gates."""
        stuck = self._dead() or self._saturated(_SATURATED)
        if not self.site.trace.carries:
            return stuck
        first_peak = self.site.at_first(Measured.REACH)
        peak = self.site.trace.latest.fit.peak
        if len(self.site.reach):
            peak = float(self.site.reach.max())
        limit = _EXPLODES if self._makes_progress else _EXPLODES_IF_STALLED
        explodes_now = peak is not None and peak >= limit
        if first_peak is not None and first_peak >= limit:
            if explodes_now or stuck or peak is None:
                return self._exploding(max(first_peak, peak or 0), first_peak)
        elif stuck is None and peak is not None and explodes_now:
            return self._exploding(peak, first_peak)
        return stuck

    def _exploding(self, peak: float, first_peak: float | None) -> Finding:
        """A fault, or a warning where rules already bound the gradient."""
        site = self.site
        peak = min(peak, 1e36)
        growth = f"its gradient grows {rounded(peak)} times on its way back"
        fix = self._fixes.smaller_recurrence()
        if first_peak is not None and first_peak < _STABLE:
            growth += ", which it did not at the first check"
            fix = fixes.LOWER_RATE
        level: Level = "warning"
        steered = {(each.model, each.site) for each in self.analysis.diagnosis.clipped}
        signals = site.trace.site.signals
        if (site.model, site.name) not in steered:
            level, text = "fault", f"explodes: {growth}."
        elif len(site.reach) or is_hypothetical(signals[0]):  # reach ignores rules
            text = f"would explode without its rules: {growth}."
        else:
            text = f"explodes despite its rules: {growth}."
        return self._finding(level, "exploding", text, fix, peak=peak, first_peak=first_peak)

    def _dead(self) -> Finding | None:
        share, first = self.site.now(Measured.DEAD), self.site.at_first(Measured.DEAD)
        if share is None or share < _DEAD:
            return None
        text = f"is dead: {share:.0%} of its ReLUs never fire, so no gradient passes them."
        fix = self._fixes.zero_biases()
        if first is not None and first < _FROM_THE_START * share:
            if self._makes_progress:
                return None
            text += f" At the first check it was {first:.0%}, so training did it."
            fix = fixes.LOWER_RATE
        return self._finding("warning", "dead", text, fix, dead=share, first_dead=first)

    def _saturated(self, limit: float) -> Finding | None:
        """`saturated` or `learning_rate`, if at least the share `limit` of the gates is stuck."""
        share, first = self.site.now(Measured.SATURATED), self.site.at_first(Measured.SATURATED)
        if share is None or share < limit:
            return None
        size = self.site.at_first(Measured.INPUT_SIZE)
        evidence = {"saturated": share, "first_saturated": first, "input_size": size}
        stuck = f"{share:.0%} of its gates are stuck where their slope is under 1% of its maximum"
        if first is not None and first < _FROM_THE_START * share:
            # A model that has learnt a crisp rule saturates too, but keeps some gates free.
            if self._makes_progress and (share < _ALL_SATURATED or self._is_learning):
                return None
            text = f"was driven into saturation by training: {stuck}, against {first:.0%} at first."
            return self._finding("warning", "learning_rate", text, fixes.LOWER_RATE, **evidence)
        text = f"is saturated: {stuck}, and most were from the start."
        fix = self._fixes.smaller_weights()
        if size is not None and size >= _LARGE_INPUTS:
            text += f" Its inputs have a size of {rounded(size)}."
            fix = fixes.NORMALISE
        return self._finding("warning", "saturated", text, fix, **evidence)

    def out_of_reach(self, ranks: int) -> Finding | None:
        """`vanishing` or `truncated`. It is only a note while the model learns all the same."""
        found = blame(self.site, self.model_sites, ranks) if self.site.trace.carries else None
        if found is None:
            return None
        dependence, window = found.dependence, found.window
        if not (dependence.is_before_window or self._is_learning):
            stuck = self._saturated(_HALF_SATURATED)  # enough to explain why nothing arrives
            if stuck is not None:
                return stuck
        depends = f"its remaining error depends on {_inputs(found)}"
        if dependence.is_before_window:
            code, fix = "truncated", fixes.longer_window(2 * dependence.lag)
            text = (
                f"has too short a window: {depends}, but backpropagation stops after "
                f"{counted(window, 'timestep')}."
            )
            if found.reach is not None and found.reach < OUT_OF_REACH:
                fix += " " + self._fixes.longer_memory(2 * dependence.lag)
        else:
            code = "vanishing"
            fix = self._fixes.longer_memory(max(min(window, 4 * dependence.lag), 2))
            if dependence.measure is Measured.TAIL:
                fix += " " + fixes.PATIENCE
            share = f"only {found.reach:.0e}" if found.reach else "none"
            text = f"cannot learn what it needs: {depends}, where {share} of its gradient arrives."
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
                f"has an error that depends on {_inputs(found)}, out of its gradient's reach. "
                "Its loss is still falling or nearly gone, so that may not matter."
            )
            return self._finding("note", "memory", text, None, **evidence)
        return self._finding("warning", code, text, fix, **evidence)


def _inputs(found: Blame) -> str:
    back = counted(found.dependence.lag, "timestep")
    if found.dependence.measure is Measured.TAIL:
        return f"inputs at least {back} back"
    if found.dependence.measure is Measured.FIRST:
        return f"its first input, about {back} back"
    return f"the input {back} back"
