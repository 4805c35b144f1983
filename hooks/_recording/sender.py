"""Sends one model's records and events to the sidecar."""

import atexit
import multiprocessing.util
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sidecar.client import Link
from sidecar.protocol.launch import Destination
from sidecar.protocol.record import Record
from sidecar.terms.events import EventKind

from .payload import Payload
from .record_copier import RecordCopier
from .schedule import StepNumber

IN_GROUP = "@group"
"""Marks a model that only some ranks share: `Net@group2` is in the group that starts at rank 2."""


@dataclass(frozen=True, slots=True)
class ModelSender:
    """Sends steps and events under a model's name. Several models may share a link."""

    name: str
    destination: Destination
    link: Link
    writer: RecordCopier

    def send(self, number: StepNumber, payload: Payload, has_scaler: bool) -> None:
        """Starts a step's record on its way. A later `poll` commits it, once it has arrived."""
        step, update, micro = number
        when = step, time.time(), update, micro
        record = Record(
            self.name, *when, payload.size, payload.blocks, has_scaler, payload.approximate
        )
        self.writer.send(record, payload.parts)

    def poll(self) -> bool:
        """Commits the records that have left their devices. True if others are on their way."""
        return self.writer.copy_queue.poll()

    def drop(self, number: StepNumber, reason: str) -> None:
        """Accounts for a chosen step that has no record."""
        self.link.drop(self.name, *number, str(reason))

    def emit_event(self, kind: EventKind, detail: dict[str, Any], step: int) -> None:
        """Stores an event about the model."""
        self.link.event(kind, {"model": self.name, **detail}, step)

    def leads_to(self, destination: Destination) -> bool:
        """Whether it sends to the same run."""
        return _run_of(self.destination) == _run_of(destination)


class LazySender:
    """Opens a model's sender at first need, and flushes the model before the link closes.

    Under `sidecar run`, a model gets a sender only once it has something to record. Its events wait
    here until then.
    """

    def __init__(
        self, open_sender: Callable[[], ModelSender | None], flush: Callable[[ModelSender], None]
    ) -> None:
        self._open_sender, self._flush = open_sender, flush
        self.sender: ModelSender | None = None
        self._waiting: list[tuple[EventKind, dict[str, Any], int]] = []
        self._pid = os.getpid()
        self._finalizer: Any = None

    def connect(self) -> ModelSender | None:
        """The sender, asked for again if there is none yet."""
        if self.sender is None and (sender := self._open_sender()) is not None:
            self.sender = sender
            # Each runs before the link's own. A multiprocessing child runs only the second.
            atexit.register(self.close)
            self._finalizer = multiprocessing.util.Finalize(None, self.close, exitpriority=2)
        while self.sender is not None and self._waiting:
            self.sender.emit_event(*self._waiting.pop(0))
        return self.sender

    def emit_event(self, kind: EventKind, detail: dict[str, Any], step: int) -> None:
        """Stores an event, now or once there is a sender."""
        self._waiting.append((kind, detail, step))
        self.connect()

    def close(self) -> None:
        """Stores what is still held. A forked child leaves that to its parent."""
        finalizer, self._finalizer = self._finalizer, None
        if finalizer is None or self.sender is None:
            return
        finalizer.cancel()
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            self._flush(self.sender)


def _run_of(destination: Destination) -> str | None:
    return os.path.realpath(destination.out) if destination.out else destination.connect


def numbered(base: str, taken: set[str]) -> str:
    """The first of `base`, `base_2`, `base_3`... that is not taken."""
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}_{count}"
    return name
