"""Rewords findings for a user of `examine`, who types `every=1` and not `--every 1`."""

import re
from dataclasses import replace

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding

_OPTION = re.compile(
    r"--(sites|signals|every|incidents|time-dim|batch-dim)\b"
    r"(?: (\d+|\w+(?:,\w+)+|influence|values|reach|locate|save)\b)?"
)


def with_keywords(analysis: Analysis) -> Analysis:
    """The same analysis, whose findings say `every=1` for `--every 1`."""
    findings = tuple(map(_reworded, analysis.diagnosis.findings))
    return replace(analysis, diagnosis=replace(analysis.diagnosis, findings=findings))


def _reworded(finding: Finding) -> Finding:
    fix = finding.fix and _OPTION.sub(_keyword, finding.fix)
    return replace(finding, text=_OPTION.sub(_keyword, finding.text), fix=fix)


def _keyword(option: re.Match[str]) -> str:
    name, value = option[1].replace("-", "_"), option[2] or ""
    if value and not value.isdigit():
        value = f'"{value}"'
    return f"{name}={value}"
