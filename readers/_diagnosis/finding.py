"""A finding: one thing that a check has to tell the user."""

from dataclasses import dataclass, field
from typing import Any, Literal

Level = Literal["fault", "warning", "note"]

LEVELS: tuple[Level, ...] = ("fault", "warning", "note")
"""The gravest first."""


@dataclass(frozen=True)
class Finding:
    """One entry of `Diagnosis.findings`. Every field is a key in `sidecar inspect --json`."""

    level: Level
    text: str
    """Whole sentences. Any text from the run must have gone through `wording.plain`."""
    code: str | None = None
    """What kind of finding it is, for programs."""
    fix: str | None = None
    """What to change, in whole sentences."""
    model: str | None = None
    site: str | None = None
    step: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    """The numbers behind it. They must be valid JSON, so none is NaN or infinite."""
