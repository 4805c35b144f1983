"""Reports what could not be recorded. Each problem gives one warning and one event."""

from collections.abc import Callable
from typing import Any, TypeAlias

from sidecar.terms.events import EventKind

from .._base.failures import warn

EmitEvent: TypeAlias = Callable[[EventKind, dict[str, Any]], None]


class Problems:
    """One recorder's sites that are not captured, and its own failures."""

    def __init__(self, emit_event: EmitEvent) -> None:
        self._emit_event = emit_event
        self.not_captured: dict[tuple[str, str], None] = {}
        """Each site with its reason, in the order in which they came up."""
        self._error_types: set[str] = set()
        self.failure: str | None = None
        """Why the current step must be dropped at its end, if it must."""

    def miss(self, site: str, reason: str) -> None:
        """Notes that a site, or some signal of it, cannot be captured."""
        if (site, reason) not in self.not_captured:
            self.not_captured[site, reason] = None
            warn(f"site {site!r} is not captured: {reason}")
            self._emit_event(EventKind.NOT_CAPTURED, {"site": site, "reason": reason})

    def reason_for(self, site: str) -> str | None:
        """The first reason that was given for a site."""
        return next((reason for name, reason in self.not_captured if name == site), None)

    def fail(self, error: Exception) -> str:
        """Reports a failure of ours. Returns the reason for dropping the step that it spoils."""
        text = f"{type(error).__name__}: {error}"
        reason = f"recording failed with {text}"
        if type(error).__name__ not in self._error_types:
            self._error_types.add(type(error).__name__)
            warn(f"{reason}. Training goes on")
            self._emit_event(EventKind.CAPTURE_ERROR, {"error": text})
        return reason

    def take_failure(self) -> str | None:
        """Returns `failure`, and clears it for the next step."""
        failure, self.failure = self.failure, None
        return failure
