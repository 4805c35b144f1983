"""Notes how much the steering rules changed."""

from collections.abc import Iterator
from typing import Any

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, rounded
from sidecar.terms.events import EventKind
from sidecar.terms.signals import STEERABLE, group_of, matches
from sidecar.terms.words import shortlist

_COUNTED = ("clamp", "clip_norm", "rule")  # what the others do is not in the `clipped` column


def check_clipped(analysis: Analysis) -> Iterator[Finding]:
    """Notes how much of each signal the rules changed."""
    shares = []
    for clipped in sorted(analysis.diagnosis.clipped, key=lambda clipped: -clipped.share):
        site = analysis.naming.site(clipped.model, clipped.site)
        shares.append(f"{rounded(100 * clipped.share)}% of {site} {plain(clipped.signal)}")
    if shares:
        yield Finding("note", f"Rules changed {shortlist(shares, MAX_LISTED)}.", "clipped")


def check_idle(analysis: Analysis) -> Iterator[Finding]:
    """Notes the rules that changed nothing that was recorded."""
    # Each rank announces a rule, and does so again when it meets more sites.
    rules: dict[tuple[str, str], dict[str, Any]] = {}
    for event in analysis.events_of_kind(EventKind.RULES):
        for rule in event.detail.get("rules", []):
            if isinstance(rule, dict) and rule.get("kind") in _COUNTED:
                rules[event.detail["model"], rule["rule"]] = rule
    notes = (_note(analysis, model, rule) for (model, _), rule in rules.items())
    yield from [note for note in notes if note is not None][:MAX_LISTED]


def _note(analysis: Analysis, model: str, rule: dict[str, Any]) -> Finding | None:
    if model not in analysis.sites_by_model:
        return None
    stats = analysis.sites_by_model[model][0].stats
    counts = [
        (clipped, count)
        for (site, signal), (clipped, count) in stats.elements.items()
        if site in rule["sites"]
        and group_of(signal) in STEERABLE
        and any(matches(pattern, signal) for pattern in rule["signals"])
    ]
    if any(clipped for clipped, _ in counts):
        return None
    elements = int(sum(count for _, count in counts))
    text = f"The rule {plain(rule['rule'])} changed nothing that was recorded"
    if elements:
        text += f": none of {elements:,} elements."
        fix = "Tighten it, unless it is only there to catch a rare spike."
    else:
        text += ", as none of its signals was."
        fix = f"To see what it does, record its sites with {plain(','.join(rule['signals']))} "
        fix += "among the --signals."
    site = rule["sites"][0] if len(rule["sites"]) == 1 else None
    evidence = {"rule": rule["rule"], "sites": rule["sites"], "elements": elements}
    return Finding("note", text, "idle_rule", fix, model, site, evidence=evidence)
