"""The checks that make a diagnosis's findings.

A check is a module here with one function, `check(analysis)`, which yields any number of
`Finding`s. It changes nothing, and does not see what other checks found. It must cope with a run
that has no steps. To add one, write the module and list it in `CHECKS`.
"""

from collections.abc import Callable, Iterable

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import (
    clipped,
    crashed,
    drops,
    empty_run,
    events,
    health,
    idle_rules,
    influence,
    missing_state,
    no_verdict,
    nonfinite,
    odd_ranks,
    overflows,
    single_step,
    spikes,
    state_wiring,
    verdicts,
    wiring,
)
from sidecar.readers._diagnosis.finding import LEVELS, Finding

Check = Callable[[Analysis], Iterable[Finding]]

# Findings of one level are shown in this order.
CHECKS: tuple[Check, ...] = (
    empty_run.check,
    nonfinite.check,
    state_wiring.check,
    wiring.check,
    health.check,
    influence.check,
    missing_state.check,
    verdicts.check,
    no_verdict.check,
    spikes.check,
    odd_ranks.check,
    drops.check,
    crashed.check,
    events.check,
    clipped.check,
    idle_rules.check,
    overflows.check,
    single_step.check,
)

# The fix for a symptom would be wrong where a cause explains it.
_CAUSES = ("state_not_passed", "axes_swapped", "reverse_unused", "padding")
_SYMPTOMS = ("vanishing", "truncated", "memory", "no_verdict", "untested")


def run_checks(analysis: Analysis) -> tuple[Finding, ...]:
    """The findings of every check, the gravest first, less the symptoms of a wiring mistake."""
    findings = [finding for check in CHECKS for finding in check(analysis)]
    explained = {
        (finding.model, site)
        for finding in findings
        if finding.code in _CAUSES
        for site in finding.evidence["sites"]
    }
    findings = [
        finding
        for finding in findings
        if finding.code not in _SYMPTOMS or not _sites_of(finding) <= explained
    ]
    return tuple(sorted(findings, key=lambda finding: LEVELS.index(finding.level)))


def _sites_of(finding: Finding) -> set[tuple[str | None, str | None]]:
    return {(finding.model, site) for site in finding.evidence.get("sites") or [finding.site]}
