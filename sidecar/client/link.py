"""A rank's connection to the sidecar. Every step that it is given is stored or counted."""

import atexit
import contextlib
import mmap
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sidecar.client import describe, identity
from sidecar.client.live_settings import SettingsByStep
from sidecar.client.local import LocalSidecar
from sidecar.client.reporting import clean, report
from sidecar.client.ring_writer import RingWriter
from sidecar.client.sender import SenderThread
from sidecar.client.stream import OutgoingStream, Slot
from sidecar.protocol import descriptors, notes, settings
from sidecar.protocol.address import Endpoint, parse_endpoint
from sidecar.protocol.launch import LINK_CLOSED, LINK_OPENED, Destination, RecordConfig
from sidecar.protocol.record import Record
from sidecar.terms.errors import UsageError
from sidecar.terms.events import EventKind
from sidecar.terms.guards import own_errors
from sidecar.terms.incidents import Captured, IncidentKind
from sidecar.terms.reasons import DropReason
from sidecar.terms.terminal import say

_REPORTED = (EventKind.SITES, EventKind.NOT_CAPTURED, EventKind.CAPTURE_ERROR, EventKind.NO_MATCH)
_QUIET_WAIT = 0.5  # a blocked rank explains itself after this long
_FULLNESS_CHECK_EVERY = 32  # `metrics` runs at every step, so it rarely checks how full the ring is
_OPEN_SLOT_WAIT = 10.0
_CLOSE_WAIT_FACTOR = 6  # times the close wait, while the sidecar still makes progress

_T = TypeVar("_T")


class Link:
    """Sends steps and events to one sidecar. A failure drops steps and warns, but does not raise.

    A model's steps must come in rising order, through `reserve` or `drop`. Rows of `metrics` and
    `incidents` may come in any order, and do not count as recorded or dropped steps.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        destination: Destination,
        config: RecordConfig,
        local: LocalSidecar | None = None,
    ) -> None:
        self.before_wait: Callable[[], None] | None = None
        """Called before the link waits, to commit the slots that are still being filled."""
        self.before_unmap: Callable[[], None] | None = None
        """Called before the ring is unmapped, to release whatever refers to its memory."""
        self._blocks_when_full = destination.on_full == "block"
        self._local = local
        self._to = str(local.path) if local else endpoint.address
        self._close_wait = settings.close_wait()
        self._pid = os.getpid()
        self._warned_topics: set[str] = set()
        self._models: set[str] = set()
        self._asked_to_commit_at = -1  # the acknowledged position when a commit was last asked for
        self._first_to_close = threading.Lock()
        self._ring_writer = RingWriter(settings.ring_bytes(config.tensors), endpoint.tag)
        self.ring: mmap.mmap | None = self._ring_writer.memory
        self._stream = OutgoingStream(
            self._ring_writer, lambda: describe.identity_note(destination, config)
        )
        self.settings = SettingsByStep(config)
        self._sender = SenderThread(
            endpoint, self._ring_writer, self.settings, self._warn, self._on_beat
        )
        if reason := self._ring_writer.shared_memory_error:
            self._warn("shm", f"no shared memory ({reason}), so records go through the socket")
            self.event(EventKind.NO_SHARED_MEMORY, {"reason": reason})
        atexit.register(self._close_at_exit)
        # A forked multiprocessing child leaves through os._exit, and runs only these.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        report(LINK_OPENED, {"to": self._to})

    @property
    def rank(self) -> int:
        known = self._stream.identity
        return known.rank if known else (identity.rank_and_world_size() or (0, 1))[0]

    def reserve(self, record: Record) -> Slot | None:
        """Room for the record. If there is none, reports the step as dropped and returns None."""
        if not self._is_usable():
            return None
        reason: str = DropReason.RING_FULL
        slot = None
        try:
            header = msgspec.msgpack.encode(record)
            open_slot = partial(self._stream.open_slot, record, header, self._settle)
            if len(record.model) > notes.MAX_NAME:
                raise ValueError(f"a model's name is longer than {notes.MAX_NAME} characters")
            if not self._register_model(record.model):
                reason = DropReason.TOO_MANY_MODELS
                self._warn(reason, f"dropping the steps of all but {notes.MAX_MODELS} models")
            elif record.size > notes.MAX_RECORD or len(header) > notes.MAX_HEADER:
                reason = DropReason.TOO_LARGE
                self._warn(reason, "a step's record is over 1 GiB: choose fewer sites or signals")
            elif (slot := open_slot()) is None:
                if self._blocks_when_full:
                    slot = self._wait_for_room(open_slot)
                elif self._sender.refusal is None:
                    self._warn(reason, f"dropping steps, as {self._sender.why_stuck()}")
        except own_errors() as error:  # no memory for a large record, say
            reason = f"{DropReason.TRANSPORT_ERROR}: {error!r}"
            self._warn("error", f"dropping a step: {error!r}")
        finally:  # Ctrl-C in a wait passes through here too
            if slot is None and not self._stream.has_slot_for(record):
                self.drop(record.model, record.step, record.update, record.micro, reason)
        return slot

    def abandon_interrupted(self) -> None:
        """Gives up this thread's open slots, which an exception has kept from being filled."""
        if os.getpid() == self._pid:
            self._stream.abandon_own_slots(DropReason.INTERRUPTED)

    def drop(self, model: str, step: int, update: int, micro: int, reason: str) -> None:
        """Reports that a step which was to be recorded has no record, and why."""
        if self._is_usable():
            model, reason = clean(model, notes.MAX_NAME), clean(reason, notes.MAX_NAME)
            self._register_model(model)
            self._stream.add(notes.DropNote(model, step, 1, 1, time.time(), update, micro, reason))
            self._announce()

    def metrics(
        self,
        model: str,
        step: int,
        update: int,
        micro: int,
        loss: float | None,
        grad_norm: float | None,
    ) -> None:
        """Adds a row to `metrics`. If the ring has no room for it, it is counted in an event."""
        if (os.getpid() != self._pid or self._stream.ended) and not self._is_usable():
            return
        if model not in self._models:
            model = clean(model, notes.MAX_NAME)
        note = notes.MetricsNote(model, step, time.time(), update, micro, loss, grad_norm)
        sent = self._stream.add_metrics(note)
        try:
            sent = sent or bool(self._wait_for_room(partial(self._stream.add_metrics, note)))
        finally:  # Ctrl-C in the wait passes through here too
            if not sent:
                self._stream.omit("metrics", model, step)
        if sent and not step % _FULLNESS_CHECK_EVERY:
            self._announce(can_wait=True)
        elif not sent and self._sender.refusal is None and "metrics" not in self._warned_topics:
            self._warn("metrics", f"leaving out rows of metrics, as {self._sender.why_stuck()}")

    def incident(
        self,
        model: str,
        step: int,
        update: int,
        micro: int,
        kind: IncidentKind,
        factor: float | None,
        captured: Captured,
        reason: str | None,
        detail: dict[str, Any],
        file: bytes | None,
    ) -> None:
        """Adds a row to `incidents`, and has the sidecar save its safetensors file, if any.

        If the file cannot be sent, the row is still stored, and its `reason` says why.
        """
        if not self._is_usable():
            return
        when = clean(model, notes.MAX_NAME), step, time.time(), update, micro
        reason = reason and clean(reason, notes.MAX_NAME)
        text = describe.fit_detail(detail)
        note = notes.IncidentNote(*when, kind, factor, captured, reason, text)
        if not file:
            self._stream.add_incident(note)
        elif len(file) > notes.MAX_FILE:
            self._stream.add_incident(note, why_no_file="the file is over 256 MiB")
        else:
            send, sent = partial(self._stream.add_incident_and_file, note, file), None
            try:
                sent = send() or self._wait_for_room(send)
            finally:
                if not sent:
                    self._stream.add_incident(note, why_no_file="the ring was full")
        self._announce()

    def subgroup(self, model: str, size: int) -> None:
        """Says that only `size` ranks share a model. It must come before the model's first step."""
        if self._is_usable():
            self._stream.add(notes.Subgroup(clean(model, notes.MAX_NAME), size))

    def event(self, kind: str, detail: dict[str, Any], step: int | None = None) -> None:
        """Adds a row to `events`. The launcher's summary is told of some kinds too."""
        if os.getpid() != self._pid:
            return
        if kind in _REPORTED:
            report(kind, detail)
        # Before the first step, init_process_group may be still to come.
        hold = not (self._stream.identity or identity.rank_and_world_size())
        self._stream.add(describe.event_note(kind, detail, step), hold=hold)
        self._announce()

    def close(self) -> None:
        """Waits for what is unacknowledged: for a bounded time, unless on_full is "block"."""
        self._close(at_exit=False)

    def _is_usable(self) -> bool:
        if os.getpid() != self._pid:
            self._warn("fork", "a forked process is not recorded: call watch() after the fork")
            return False
        return not self._stream.ended

    def _settle(self, position: int, reason: str | None) -> None:
        if os.getpid() == self._pid:
            self._stream.settle(position, reason)
            self._announce()

    def _announce(self, can_wait: bool = False) -> None:
        """Wakes the sender if it must send the new note, or ask for a commit.

        A sidecar that maps the ring polls it, and needs no message until the ring is filling.
        A note that `can_wait` goes to any other sidecar with the next heartbeat.
        """
        ring_writer = self._ring_writer
        if self._stream.ended:
            return
        if self._asked_to_commit_at != ring_writer.acked and (
            ring_writer.outside or ring_writer.is_filling()
        ):
            self._asked_to_commit_at = ring_writer.acked
            self._sender.wake(urgent=True)
        elif not (self._sender.mapped or can_wait):
            self._sender.wake()

    def _register_model(self, model: str) -> bool:
        """Registers a model. Returns False if the link has as many as a sidecar will follow."""
        if len(self._models) < notes.MAX_MODELS:
            self._models.add(model)
        return model in self._models

    def _wait_for_room(self, attempt: Callable[[], _T]) -> _T | None:
        """With on_full="block", repeats an attempt until it succeeds, or waiting cannot help."""
        if not self._blocks_when_full:
            return None
        self._call(self.before_wait)
        self._sender.wake(urgent=True)
        started = slot_open_since = time.monotonic()
        while not (result := attempt()):
            if self._stream.ended or self._sender.refusal:
                break
            # An open slot holds up all later notes. Another thread may be filling it, but if it is
            # our caller's, it will never be committed while we wait.
            if not self._stream.waits_for_open_slot():
                slot_open_since = time.monotonic()
            elif time.monotonic() - slot_open_since > _OPEN_SLOT_WAIT:
                break
            self._explain_wait(started)
            self._sender.sleep(started)
        return result

    def _explain_wait(self, started: float) -> None:
        """Tells the user, once for each cause, why a long wait goes on."""
        if time.monotonic() - started > _QUIET_WAIT:
            why = self._sender.why_stuck()
            self._warn(f"wait {why}", f"waiting, because on_full is 'block' and {why}")

    def _on_beat(self, answered: bool) -> None:
        """Runs on the sender's thread every second."""
        self._stream.flush()
        if self._local is not None:
            self._local.revive(answered)

    def _close_at_exit(self) -> None:
        """Ctrl-C cuts the wait short. The process is ending anyway, so it needs no traceback."""
        with contextlib.suppress(KeyboardInterrupt):
            self._close(at_exit=True)

    def _close(self, at_exit: bool) -> None:
        """Ends the stream and waits for the sidecar. Only the first call does anything."""
        if os.getpid() != self._pid or not self._first_to_close.acquire(blocking=False):
            return
        self._finalizer.cancel()
        if not at_exit:
            atexit.unregister(self._close_at_exit)
        finished = False
        try:
            self._call(self.before_wait)
            self._stream.end()
            has_data = self._stream.chosen or self._stream.undelivered_rows()
            delivered = self._drain(bounded=not (self._blocks_when_full and has_data))
            # Close goes apart from the steps: it is acknowledged only once the files are written.
            self._stream.add_close()
            finished = delivered and self._drain(bounded=True)
        finally:
            self._release(finished, at_exit)

    def _drain(self, bounded: bool) -> bool:
        """Waits until every note is acknowledged. Returns whether that happened."""
        sender, wait, acked = self._sender, self._close_wait, -1
        started = time.monotonic()
        while not self._stream.is_acknowledged() and sender.refusal is None:
            self._stream.flush()
            if self._ring_writer.acked != acked:
                acked, sender.progress = self._ring_writer.acked, time.monotonic()
                sender.wake(urgent=True)
            if not bounded:
                self._explain_wait(started)
            elif time.monotonic() > min(
                sender.progress + wait, started + _CLOSE_WAIT_FACTOR * wait
            ):
                return False
            sender.sleep(started)
        return sender.refusal is None

    def _release(self, finished: bool, at_exit: bool) -> None:
        """Stops the sender, reports what was not delivered, and frees the ring."""
        self._stream.end()
        why = self._sender.why_stuck()
        stopped = self._sender.stop()
        counts = self._stream.counts()
        missing, rows = counts["undelivered"], self._stream.undelivered_rows()
        of_tables = " and ".join(f"{count} rows of {table}" for table, count in rows.items())
        if missing:
            steps = f"{missing} of {counts['chosen']} steps were not delivered"
            self._warn("lost", f"{steps}, nor {of_tables}: {why}" if rows else f"{steps}: {why}")
        elif rows:
            self._warn("lost", f"{of_tables} were not delivered: {why}")
        report(LINK_CLOSED, {**counts, "to": self._to, "why": why if missing else None})
        # A sidecar on this host can still empty the ring when it comes back, and then removes it.
        is_in_reach = self._local is not None or self._sender.mapped
        self._ring_writer.release(remove=not ((missing or rows) and is_in_reach))
        if stopped and not at_exit:
            self._call(self.before_unmap)
            self.ring = None
            self._ring_writer.unmap()
        if finished and self._local is not None:
            self._local.wait_for_exit()

    def _call(self, callback: Callable[[], None] | None) -> None:
        """Runs one of the owner's callbacks, and turns its failure into a warning."""
        try:
            if callback is not None:
                callback()
        except own_errors() as error:
            self._warn("callback", f"could not finish the records in flight: {error!r}")

    def _warn(self, topic: str, message: str) -> None:
        """Prints a message, once for each topic."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            say(f"rank {self.rank}: {message}")


def open_link(destination: Destination, config: RecordConfig) -> Link:
    """Connects to a sidecar, which is started first if the destination is a folder.

    Raises UsageError or OSError, naming the cause and the fix. Nothing raises afterwards.
    """
    if (destination.out is None) == (destination.connect is None):
        raise UsageError(
            "give either out= (a folder, for which a sidecar is started) or connect= (the address "
            "of `sidecar serve`), and not both"
        )
    if destination.on_full not in ("drop", "block"):
        raise UsageError(f"on_full must be 'drop' or 'block', not {destination.on_full!r}")
    check_job_name(destination.job)
    settings.check_all()
    descriptors.check_free(descriptors.FOR_LINK)
    if destination.connect is not None:
        if destination.resume:
            raise UsageError("resume goes with out=. With connect=, name the run's job to go on")
        return Link(parse_endpoint(destination.connect, destination.key), destination, config)
    if destination.key is not None:
        raise UsageError("a key goes with connect=. The sidecar of out= is private, and needs none")
    if not destination.out:
        raise UsageError("out is empty. Give the folder for the run, such as 'runs/a'")
    local = LocalSidecar(Path(destination.out), destination)
    return Link(local.endpoint, destination, config, local)


def check_job_name(job: object) -> None:
    """Raises UsageError unless the name is None, or text that the protocol can carry."""
    is_text = isinstance(job, str) and job != "" and clean(job, notes.MAX_NAME) == job
    if job is not None and not is_text:
        raise UsageError(f"a job's name must be text of 1 to {notes.MAX_NAME} bytes")
