"""The values of `kind` in the `events` table."""

from enum import StrEnum


class EventKind(StrEnum):
    """What happened. docs/format.md gives each kind's detail."""

    SITES = "sites"
    NOT_CAPTURED = "not_captured"
    CAPTURE_ERROR = "capture_error"
    NO_MATCH = "no_match"
    PINNING_FAILED = "pinning_failed"
