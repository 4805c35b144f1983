"""A finding: one thing that a check has to tell the user."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["fault", "warning", "note"]

LEVELS: tuple[Level, ...] = ("fault", "warning", "note")
"""The gravest first."""


@dataclass(frozen=True)
class Finding:
    """One entry of `Diagnosis.findings`. Every field is a key in `sidecar inspect --json`."""

    level: Level
    text: str
    """Whole sentences. Any text from the run must have gone through `wording.plain`."""
