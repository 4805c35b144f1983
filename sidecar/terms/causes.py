"""Where an incident can come from."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Cause(StrEnum):
    """Where a NaN or a spike came from: `source` in an incident's `detail`."""

    INPUT = "input"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OTHER_RANK = "other_rank"
    """This rank's own gradient was normal, and the one that it got from the others was not."""


@dataclass(frozen=True)
class Operation:
    """The operation that turned finite numbers into a NaN or an infinity."""

    name: str
    path: str | None
    """The script's file that called it."""
    line: int | None
    phase: str = "forward"
    """`backward` if its value was finite, and its gradient was not."""

    def __str__(self) -> str:
        name = f"the gradient of `{self.name}`" if self.phase == "backward" else f"`{self.name}`"
        return name if self.path is None else f"{name} at {self.path}:{self.line}"


def bad_input(detail: dict[str, Any]) -> dict[str, Any] | None:
    """The entry of an incident's `detail` for the model's first non-finite input, if it has one."""
    first_bad_output = detail.get("first_bad_output")
    for entry in detail.get("inputs", ()):
        is_mask = entry["value"] == "-inf" and entry["mean_abs"] == 0
        # If a model's parts are called one by one, a later input is an earlier output.
        is_passed_on = first_bad_output is not None and entry["order"] > first_bad_output
        if not (entry["finite"] or is_mask or is_passed_on):
            found: dict[str, Any] = entry
            return found
    return None
