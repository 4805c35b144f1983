"""The values of `kind` and `captured` in the `incidents` table."""

from enum import StrEnum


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
