"""The checks that make a diagnosis's findings, a module to a subject.

A check is a function `check_*(analysis)` that yields any number of `Finding`s. It changes nothing,
and does not see what other checks found. It must cope with a run that has no steps. To add one,
write it and list it in `CHECKS`.
"""

from collections.abc import Callable, Iterable

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks import health, incidents, learning, reach, recording, wiring
from sidecar.readers._diagnosis.result import LEVELS, Finding

# Findings of one level are shown in this order.
CHECKS: tuple[Callable[[Analysis], Iterable[Finding]], ...] = (
    recording.check_command,
    recording.check_empty,
    incidents.check_nonfinite,
    wiring.check_state,
    learning.check_learning,
    wiring.check_reading,
    health.check_health,
    reach.check_untested,
    reach.check_causality,
    incidents.check_missing_state,
    reach.check_memory,
    reach.check_no_verdict,
    incidents.check_spikes,
    incidents.check_chained_passes,
    incidents.check_odd_ranks,
    recording.check_drops,
    recording.check_unfinished,
    recording.check_events,
    recording.check_clipped,
    recording.check_idle,
    incidents.check_overflows,
    recording.check_few_steps,
)

# The fix for a symptom would be wrong where a cause explains it. So the two dicts list, by the code
# of a cause, the codes that it hides: at the sites that it names, and anywhere in its model.
_FADING = {"vanishing", "underflow", "truncated", "memory", "window"}
_STUCK = {"learning_rate", "exploding", "saturated", "dead"}
_SLOW = {"not_learning", "learning_rate_low"}
_WIRING = ("state_not_passed", "axes_swapped", "reverse_unused", "padding")
_AT_ITS_SITES = dict.fromkeys(_WIRING, _FADING | {"no_verdict", "untested"})
_IN_ITS_MODEL = {
    **dict.fromkeys((*_WIRING, "state_not_detached", "ranks_diverge"), frozenset({"not_learning"})),
    **dict.fromkeys(
        ("vanishing", "underflow", "truncated", "learning_rate_low"), frozenset({"not_learning"})
    ),
    **dict.fromkeys((*_STUCK, "nonfinite"), _SLOW | {"no_gradient"}),
    **dict.fromkeys(("not_updated", "targets_leak"), _SLOW | _FADING),
    **dict.fromkeys(("loss_broadcast", "double_softmax"), _SLOW | _FADING | {"learning_rate"}),
    "no_gradient": _SLOW | _FADING | {"no_verdict", "untested", "empty_run", "dropped"},
    "gradients_not_cleared": _SLOW | _FADING | _STUCK | {"spike", "no_gradient"},
    "targets_unscaled": _SLOW | _FADING | _STUCK | {"spike"},
    "samples_mixed": _SLOW | _FADING | {"axes_swapped", "reverse_unused", "padding"},
}


def run_checks(analysis: Analysis) -> tuple[Finding, ...]:
    """The findings of every check, the most serious first, less those that a cause explains."""
    findings = [finding for check in CHECKS for finding in check(analysis)]
    causes = [each for each in findings if each.level != "note"]
    kept = [each for each in findings if not _is_explained(analysis, each, causes)]
    return tuple(sorted(kept, key=lambda finding: LEVELS.index(finding.level)))


def _is_explained(analysis: Analysis, finding: Finding, causes: list[Finding]) -> bool:
    at_sites = [each for each in causes if finding.code in _AT_ITS_SITES.get(each.code or "", ())]
    if at_sites and _sites_of(finding) <= {site for each in at_sites for site in _sites_of(each)}:
        return True
    # A model with no steps of its own is a part of the others, such as their head.
    with_steps = {each.model for each in analysis.diagnosis.learning}
    return any(
        finding.code in _IN_ITS_MODEL.get(cause.code or "", ())
        and (finding.model in (cause.model, None) or cause.model not in with_steps)
        for cause in causes
    )


def _sites_of(finding: Finding) -> set[tuple[str | None, str | None]]:
    return {(finding.model, site) for site in finding.evidence.get("sites") or [finding.site]}
