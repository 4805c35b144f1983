"""The checks that make a diagnosis's findings, a module to a subject.

A check is a function `check_*(analysis)` that yields any number of `Finding`s. It changes nothing,
and does not see what other checks found. It must cope with a run that has no steps. To add one,
write it and list it in `CHECKS`.
"""

from collections.abc import Callable, Iterable

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import (
    health,
    incidents,
    ranks,
    reach,
    recording,
    rules,
    wiring,
)
from sidecar.readers._diagnosis.result import LEVELS, Finding

# Findings of one level are shown in this order.
CHECKS: tuple[Callable[[Analysis], Iterable[Finding]], ...] = (
    recording.check_empty,
    incidents.check_nonfinite,
    wiring.check_state,
    wiring.check_reading,
    health.check_health,
    reach.check_untested,
    reach.check_causality,
    incidents.check_missing_state,
    reach.check_memory,
    reach.check_no_verdict,
    incidents.check_spikes,
    incidents.check_chained_passes,
    ranks.check_odd_ranks,
    recording.check_drops,
    recording.check_unfinished,
    recording.check_events,
    rules.check_clipped,
    rules.check_idle,
    incidents.check_overflows,
    recording.check_few_steps,
)

# The fix for a symptom would be wrong where a cause explains it.
_CAUSES = ("state_not_passed", "axes_swapped", "reverse_unused", "padding")
_SYMPTOMS = ("vanishing", "truncated", "memory", "no_verdict", "untested")


def run_checks(analysis: Analysis) -> tuple[Finding, ...]:
    """The findings of every check, the most serious first, less those that a cause explains."""
    findings = [finding for check in CHECKS for finding in check(analysis)]
    explained = {site for each in findings if each.code in _CAUSES for site in _sites_of(each)}
    kept = [
        each for each in findings if each.code not in _SYMPTOMS or not _sites_of(each) <= explained
    ]
    return tuple(sorted(kept, key=lambda finding: LEVELS.index(finding.level)))


def _sites_of(finding: Finding) -> set[tuple[str | None, str | None]]:
    return {(finding.model, site) for site in finding.evidence.get("sites") or [finding.site]}
