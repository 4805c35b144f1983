"""What a diagnosis holds. The names of these fields are the keys of `sidecar inspect --json`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sidecar.readers._data.timeline import Drop
from sidecar.readers._diagnosis.measures.learning import Learning
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.measures.spikes import Spike
from sidecar.readers._diagnosis.measures.stats import Clipped, OddRank

Status = Literal["problems", "healthy", "unknown"]
Level = Literal["fault", "warning", "note"]

LEVELS: tuple[Level, ...] = ("fault", "warning", "note")
"""The most serious first."""


@dataclass(frozen=True)
class Finding:
    """One thing that a check has to tell the user."""

    level: Level
    text: str
    """Whole sentences. Any text from the run must have gone through `wording.plain`."""
    code: str | None = None
    """What kind of finding it is, for programs."""
    fix: str | None = None
    """What to change, in whole sentences. Code to paste follows a colon, between backticks, and
    ends its sentence. It is then shown on a line of its own."""
    model: str | None = None
    site: str | None = None
    step: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    """The numbers behind it. They must be valid JSON, so none is NaN or infinite."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `Run.diagnose` found. Print it for the findings in words."""

    state: str
    steps: int
    """Steps that at least one rank stored, over all models and attempts."""
    world_size: int
    sites: tuple[Site, ...]
    first_nonfinite: Nonfinite | None
    overflows: int
    spikes: tuple[Spike, ...]
    odd_ranks: tuple[OddRank, ...]
    clipped: tuple[Clipped, ...]
    drops: tuple[Drop, ...]
    events: dict[str, int]
    findings: tuple[Finding, ...] = ()
    learning: tuple[Learning, ...] = ()
    status: Status = "unknown"
    """`healthy` only if there is no warning, every model learns, and every site was checked."""
    headline: str = ""
    """The status in a few words."""

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts and lists, as `sidecar inspect --json` prints them."""
        plain: dict[str, Any] = json.loads(json.dumps(asdict(self), allow_nan=False))
        return plain

    def __repr__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(finding.text)
            if finding.fix:
                lines.append(f"  Fix: {finding.fix}")
        return "\n".join(lines)
