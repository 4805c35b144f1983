"""The values of `kind` and `captured` in the `incidents` table, and the steps to trace."""

import re
from enum import StrEnum

from sidecar.terms.errors import UsageError


class IncidentKind(StrEnum):
    """What was wrong with a step."""

    NONFINITE = "nonfinite"
    SPIKE = "spike"


class Captured(StrEnum):
    """How much of an incident's step was recorded."""

    FULL = "full"
    """Every site, as for a chosen step."""
    BOUNDARY = "boundary"
    """Only the model's own inputs and the gradients of its outputs."""


def parse_trace(steps: object) -> tuple[int, int]:
    """The first and last step of `--trace` or `trace=`: 7, "7:9", (7, 9) or range(7, 10)."""
    ends = steps if isinstance(steps, tuple | list) else str(steps).split(":")
    if isinstance(steps, range):
        ends = [steps.start, steps.stop - 1]
    texts = [str(end).strip() for end in ends]
    if len(texts) in (1, 2) and all(re.fullmatch("[0-9]{1,15}", text) for text in texts):
        first, last = int(texts[0]), int(texts[-1])
        if first <= last:
            return first, last
    raise UsageError(
        f"cannot trace {steps!r}. Give one step, such as 137, or the first and last, as in 130:137"
    )
