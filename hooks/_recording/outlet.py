"""One model's way to the sidecar."""

import os
import time
from dataclasses import dataclass
from typing import Any

from sidecar.client import Link
from sidecar.protocol.launch import Destination
from sidecar.protocol.record import Record
from sidecar.terms.events import EventKind

from .courier import Courier
from .payload import Payload
from .schedule import StepNumber

IN_GROUP = "@group"
"""Follows the name of a model that only some ranks share, and comes before the first of them."""


@dataclass(frozen=True, slots=True)
class Outlet:
    """Sends steps and events under a model's name. Several models may share a link."""

    name: str
    destination: Destination
    link: Link
    courier: Courier

    def send(self, number: StepNumber, payload: Payload, has_scaler: bool) -> None:
        """Starts a step's record on its way. `courier.poll` commits it when it has arrived."""
        step, update, micro = number
        when = step, time.time(), update, micro
        record = Record(
            self.name, *when, payload.size, payload.blocks, has_scaler, payload.approximate
        )
        self.courier.send(record, payload.parts)

    def drop(self, number: StepNumber, reason: str) -> None:
        """Accounts for a chosen step that has no record."""
        self.link.drop(self.name, *number, str(reason))

    def emit_event(self, kind: EventKind, detail: dict[str, Any], step: int) -> None:
        """Stores an event about the model."""
        self.link.event(kind, {"model": self.name, **detail}, step)

    def leads_to(self, destination: Destination) -> bool:
        """Whether it sends to the same run."""
        return _run_of(self.destination) == _run_of(destination)


def _run_of(destination: Destination) -> str | None:
    return os.path.realpath(destination.out) if destination.out else destination.connect


def numbered(base: str, taken: set[str]) -> str:
    """The first of `base`, `base_2`, `base_3`... that is not taken."""
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}_{count}"
    return name
