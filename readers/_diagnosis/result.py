"""What a diagnosis holds. The names of these fields are the keys of `sidecar inspect --json`."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from sidecar.readers._data.timeline import Drop
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.clipped import Clipped
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.measures.ranks import OddRank
from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.measures.spikes import Spike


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
