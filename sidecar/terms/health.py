"""The names in the `measure` column of the `health` table, except those of the wiring checks."""

from enum import StrEnum


class Measured(StrEnum):
    """What a health check measures. docs/findings.md says what each means."""

    REACH = "reach"
    DEPENDENCE = "dependence"
    TAIL = "dependence.tail"
    FIRST = "dependence.first"
    ARRIVING = "arriving"
    SAME_ERROR = "arriving.likeness"
    WINDOW = "window"
    LENGTH = "length"
    CUT_OFF = "cut_off"
    SATURATED = "saturated"
    DEAD = "dead"
    SILENT = "silent"
    INPUT_SIZE = "input_size"
    GATES = "gates"
    BIASES = "biases"
    REPEATED = "repeated"
    FLOAT16 = "float16"


class Skipped(StrEnum):
    """Why a check could not measure a site's `reach`. Each is a measure whose value is 1."""

    FUNCTION = "skipped.function"
    GRAPH = "skipped.graph"
    FAILED = "skipped.failed"


FEWEST_SAMPLES = 4
"""The dependence test is not defined for fewer."""
POOL_BELOW = 16
"""A smaller batch is tested together with those of the checks before it."""
POOLED_SAMPLES = 32
"""How many samples such a pool holds."""
