"""Turns the ranks' notes into journal entries. It touches no file and no socket."""

import contextlib
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from sidecar.protocol import notes
from sidecar.protocol.check import decode_record
from sidecar.protocol.control import Change, index_at
from sidecar.protocol.launch import RecordConfig
from sidecar.protocol.messages import Ending
from sidecar.protocol.notes import FramedNote, ProtocolError
from sidecar.server.barrier import StepBarrier
from sidecar.server.ranks import RankRegistry, RankState
from sidecar.server.size_limit import SizeLimit
from sidecar.store import saved
from sidecar.store.entries import (
    Bytes,
    Dropped,
    Entry,
    Event,
    IncidentRow,
    Item,
    MetricsRow,
    State,
    Stored,
)
from sidecar.store.replay import Replay
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import DropReason, RefusalReason

_ROW_WEIGHT = 128  # bytes that an entry, or a dropped step, counts for toward a checkpoint
_REFUSALS_EVERY = 10.0
_CHANGES, _KEPT_CHANGES = "changes", 8
_changes_decoder = msgspec.msgpack.Decoder(tuple[int, list[Change]])
_SIGNALS = {int(each): each.name for each in signal.Signals}


class About(msgspec.Struct):
    """What a rank says of its job, for run.json."""

    command: list[str] | None = None
    settings: dict[str, Any] = {}
    versions: dict[str, Any] = {}


_about_decoder = msgspec.json.Decoder(About)


class BatchBuilder:
    """Gathers the next batch of journal entries. None is acknowledged before it is written."""

    def __init__(
        self, replay: Replay, rank_wait: float, any_job: bool, limit: SizeLimit | None = None
    ) -> None:
        self.registry = RankRegistry(replay.state, any_job)
        self.barrier = StepBarrier(replay, self.registry, rank_wait)
        self.limit = limit or SizeLimit(None)
        self.config = RecordConfig()
        """The options that the job was started with."""
        self.changed_attempt, self.changes = -1, [Change()]
        """The latest changes to those options, and the attempt whose steps they name."""
        if state := replay.state.get(_CHANGES):
            self.changed_attempt, self.changes = _changes_decoder.decode(state)
        self.now = 0.0
        """Seconds for which the sidecar has been able to receive. Every wait is timed by it."""
        self.weight = 0
        """The batch's size in bytes, with an allowance for the rows that it becomes."""
        self.about: About | None = None
        """The job's description, from the first rank to join this sidecar."""
        self.rules: list[dict[str, Any]] = []
        """The steering rules that this batch announces."""
        self.defers_new_steps = False
        """No new step is begun, so that a sidecar which stops leaves none half received."""
        self.is_job_stopped = False
        """The sidecar of one job got SIGTERM, which a scheduler sends to all of its processes."""
        self.endings: dict[str, bool] = {}
        """For each process whose launcher has reported its end, whether that was by SIGTERM."""
        self._last_endings: dict[str, Ending] = {}
        self._items: list[Item] = []
        self._files: list[tuple[IncidentRow, str, Bytes]] = []
        """The incidents' files that are still to be saved, each with its row and its name."""
        self._changed: dict[str, RankState] = {}
        self._refused: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._next_refusals = 0.0

    def resume(self) -> None:
        """Makes the next rank to join begin a new attempt, with its own options unchanged."""
        self.registry.resume()
        self._add(self.registry.state())
        self._set_changes([Change()])

    def configure(self, settings: dict[str, Any]) -> None:
        """Takes the job's options, as run.json has them."""
        with contextlib.suppress(msgspec.ValidationError):
            self.config = msgspec.convert(settings, RecordConfig)
            self.limit.follow_job(self.config.max_size)

    def change(self, change: Change, cause: str) -> None:
        """Adds a change of the settings, and an event for it."""
        self._set_changes(
            [*self.changes_for(self.registry.latest_attempt), change][-_KEPT_CHANGES:]
        )
        settings = change.applied_to(self.config)._asdict()
        detail = {
            "cause": cause,
            **settings,
            "first_steps": change.first_steps,
            "traces": change.traces,
        }
        step = min(change.first_steps.values(), default=None)
        text = msgspec.json.encode(detail).decode()
        self._add(
            Event(time.time(), self.changed_attempt, None, step, EventKind.SETTINGS_CHANGED, text)
        )

    def changes_for(self, attempt: int | None) -> list[Change]:
        """The changes as an attempt's ranks get them. A later attempt begins with the newest."""
        if attempt == self.changed_attempt:
            return self.changes
        return [replace(self.changes[-1], first_steps={}, traces={})]

    def join(self, name: str, who: notes.Identity) -> RankState:
        """Admits the stream `name` to the run. Raises ProtocolError if it does not belong."""
        about = notes.decode_with(_about_decoder, who.about)
        member = self.registry.admit(name, who)
        if self.about is None:
            self.about = about
            self.configure(about.settings)
        self._add(self.registry.state())
        detail = {"job": who.job, "host": who.host, "world_size": who.world_size}
        self.event(EventKind.RANK_JOINED, detail, member)
        return member

    def take(self, member: RankState, frame: FramedNote, data: Bytes | DropReason) -> None:
        """Adds a note's entries to the batch. `data` is its data, or the reason why it has none."""
        note = frame.note
        self.weight += len(frame.raw)
        if isinstance(note, notes.MetricsNote):
            self._advance_rows(member, note.model, note.step)
            if note.step % self.changes[-1].thinning:
                member.thinned_metrics += 1
                self.weight -= len(frame.raw)
            else:
                self._add(MetricsRow(member.attempt, member.rank, *astuple(note)))
        elif isinstance(note, notes.SlotNote):
            self._take_slot(member, note, frame, data)
        elif isinstance(note, notes.IncidentNote):
            self._take_incident(member, note, data)
        elif isinstance(note, notes.DropNote):
            if note.repeated > notes.MAX_DROP_NAMES:
                raise ProtocolError(
                    "too many dropped steps for such long names", RefusalReason.OVERSIZED
                )
            self._advance_steps(
                member, note.model, note.step, note.step + (note.count - 1) * note.stride
            )
            place = member.attempt, member.rank, member.sharing(note.model)
            self._add(Dropped(*place, *astuple(note)), rows=note.count)
            self.weight += note.repeated
        elif isinstance(note, notes.EventNote):
            detail = notes.decode_object(note.detail)
            if note.kind == EventKind.RULES and isinstance(rules := detail.get("rules"), list):
                model = {"model": detail.get("model")}
                self.rules += [model | rule for rule in rules if isinstance(rule, dict)]
            if self.limit.has_room(self.weight):
                fields = member.attempt, member.rank, note.step, note.kind, note.detail
                self._add(Event(note.time, *fields))
            else:
                member.omitted_events += 1
        elif isinstance(note, notes.Subgroup):
            if len(member.subgroups) < notes.MAX_MODELS:
                member.subgroups[note.model] = min(note.size, member.world_size)
        elif isinstance(note, notes.Close):
            member.status = "closed"
            self.barrier.closed_at[member.name] = self.now
            metrics = note.metrics - member.thinned_metrics
            counts = {"chosen": note.chosen, "metrics": metrics, "incidents": note.incidents}
            if member.omitted_events:
                self.event(EventKind.EVENTS_OMITTED, {"count": member.omitted_events}, member)
            self.event(EventKind.RANK_CLOSED, {**counts, "last_steps": member.last}, member)
        else:
            raise ProtocolError("a stream said twice who it is")

    def defers(self, member: RankState | None, note: notes.Note) -> bool:
        """Whether a note is to stay with its rank, for the next sidecar."""
        if not self.defers_new_steps or member is None or not isinstance(note, notes.SlotNote):
            return False
        return note.step > self.barrier.newest(member.attempt, note.model)

    def advance(self, member: RankState, position: int) -> None:
        """Notes how far a stream has been read. That is journalled with the batch."""
        member.position = position
        self._changed[member.name] = member

    def mark_lost(self, member: RankState, why: str) -> None:
        """Stops waiting for a rank that died or fell silent."""
        if member.status == "open":
            member.status = "lost"
            self._changed[member.name] = member
            detail = {"reason": why, "host": member.host, "last_steps": member.last}
            is_stopped = self.is_job_stopped or self.endings.get(member.process)
            kind = EventKind.RANK_STOPPED if is_stopped else EventKind.RANK_LOST
            self.event(kind, detail, member, max(member.last.values(), default=None))

    def take_ending(self, ending: Ending) -> None:
        """Notes how a launcher's command ends. A message that is sent again counts once."""
        self.endings |= dict.fromkeys(ending.processes, ending.is_stopped)
        if ending.status is not None and self._last_endings.get(ending.host) != ending:
            self._last_endings[ending.host] = ending
            status, name = ending.status, _SIGNALS.get(-ending.status)
            detail: dict[str, Any] = {
                "status": 128 - status if status < 0 else status,
                "signal": name,
            }
            detail |= {"stopped": ending.is_stopped, "host": ending.host}
            self.event(EventKind.COMMAND_ENDED, detail)

    def mark_returned(self, member: RankState) -> None:
        """Waits again for a lost rank that has been heard from."""
        if member.status == "lost":
            member.status = "open"
            self._changed[member.name] = member
            self.event(EventKind.RANK_RETURNED, {}, member)

    def event(
        self,
        kind: EventKind,
        detail: dict[str, Any],
        of: RankState | None = None,
        step: int | None = None,
    ) -> None:
        """Adds an event of the sidecar's own, about the rank `of` if one is given."""
        attempt, rank = (of.attempt, of.rank) if of else (None, None)
        text = msgspec.json.encode(detail).decode()
        self._add(Event(time.time(), attempt, rank, step, kind, text))

    def refuse(self, error: ProtocolError, count: int = 1) -> None:
        """Counts a refusal. Counts are written now and then, so a flood makes only a few rows."""
        self._refused[error.kind] += count
        self._examples.setdefault(error.kind, str(error))

    def save_files(self, save: Callable[[str, Bytes], None]) -> None:
        """Saves the incidents' files. Their rows join the batch whether or not that works."""
        while self._files:
            row, name, data = self._files.pop(0)
            self.weight -= len(data)
            try:
                save(name, data)
            except OSError as error:
                self._add(_without_file(row, error.strerror or str(error)))
            else:
                self._add(saved.listing(name, data))
                self._add(replace(row, file=name))

    def batch(self, last: bool = False) -> list[Item]:
        """The items to write. They stay until `written` is called."""
        for sealed in self.barrier.due(self.now):
            self._add(sealed)
        if self._refused and (last or self.now >= self._next_refusals):
            for kind, count in self._refused.items():
                example = self._examples.pop(kind)
                self.event(EventKind.REFUSED, {"reason": kind, "count": count, "example": example})
            self._refused.clear()
            self._next_refusals = self.now + _REFUSALS_EVERY
        return [*self._items, *(Item(member.state()) for member in self._changed.values())]

    def written(self) -> None:
        """Starts a new batch, now that the last one is durable."""
        self._items, self._changed, self.rules, self.weight = [], {}, [], 0

    def _take_slot(
        self, member: RankState, slot: notes.SlotNote, frame: FramedNote, data: Bytes | DropReason
    ) -> None:
        """Adds a slot's record, or a dropped step if the record is missing or wrong."""
        self._advance_steps(member, slot.model, slot.step, slot.step)
        place = member.attempt, member.rank, member.sharing(slot.model)
        if frame.state == notes.ABANDONED:
            reason = frame.reason
        elif isinstance(data, DropReason):
            reason = data
        elif slot.model not in member.last:
            reason = DropReason.TOO_MANY_MODELS
        elif not self.limit.has_room(self.weight + slot.size) or self._is_thinned_out(member, slot):
            reason = DropReason.MAX_SIZE
        else:
            view = memoryview(data)
            try:
                record = decode_record(slot, view[slot.size :])
            except ProtocolError as error:
                self.refuse(error)
                oversized = error.kind == RefusalReason.OVERSIZED
                reason = DropReason.TOO_LARGE if oversized else DropReason.MALFORMED
            else:
                late = not self.barrier.expect(member.attempt, record, self.now)
                self._add(Stored(*place, record, late), view[: slot.size])
                self.weight += slot.header_size
                if late:
                    self.event(EventKind.LATE, {"model": slot.model}, member, slot.step)
                return
        when = slot.time, slot.update, slot.micro
        self._add(Dropped(*place, slot.model, slot.step, 1, 1, *when, reason))

    def _is_thinned_out(self, member: RankState, slot: notes.SlotNote) -> bool:
        """Whether to drop a step because its rank has not yet heard that it must record less.

        That happens when a run fills its size limit faster than a change can reach the ranks.
        """
        changes = self.changes_for(member.attempt)
        in_force = changes[index_at(changes, slot.model, slot.step)]
        behind = self.limit.thinning // in_force.thinning
        if behind <= 2:
            return False
        count, is_incident = divmod(slot.step, in_force.applied_to(self.config).every)
        return not is_incident and count % behind != 0

    def _set_changes(self, changes: list[Change]) -> None:
        self.changed_attempt, self.changes = self.registry.latest_attempt, changes
        self._add(State(_CHANGES, msgspec.msgpack.encode((self.changed_attempt, changes))))

    def _take_incident(
        self, member: RankState, note: notes.IncidentNote, data: Bytes | DropReason
    ) -> None:
        """Adds an incident's row, or keeps it until its file is saved."""
        notes.decode_object(note.detail)
        self._advance_rows(member, note.model, note.step)
        shared = {name: getattr(note, name) for name in IncidentRow.__struct_fields__[2:-1]}
        row = IncidentRow(member.attempt, member.rank, **shared)
        unsaved_bytes = note.size + sum(len(file) for _, _, file in self._files)
        if not note.size:
            self._add(row)
        elif isinstance(data, DropReason):
            self._add(_without_file(row, f"it did not arrive ({data})"))
        elif not self.limit.has_room_to_save(unsaved_bytes, note.kind):
            self._add(_without_file(row, "--max-size leaves no room for it"))
        else:
            self._files.append((row, saved.saved_name(row, member.name, member.position), data))
            self.weight += len(data)

    def _advance_steps(self, member: RankState, model: str, first: int, last: int) -> None:
        """Notes that a rank has reported these steps. Raises ProtocolError unless they rise."""
        if first <= member.last.get(model, -1):
            raise ProtocolError(f"step {first} of {model} came after step {member.last[model]}")
        if model in member.last or self._begin(member, member.last, model, first):
            member.last[model] = last

    def _advance_rows(self, member: RankState, model: str, step: int) -> None:
        """Notes that a rank has sent a row of this step."""
        if model in member.reached or self._begin(member, member.reached, model, step):
            member.reached[model] = max(step, member.reached.get(model, -1))

    def _begin(self, member: RankState, followed: dict[str, int], model: str, step: int) -> bool:
        """Takes a model's first step. Returns False if too many models are followed already."""
        if len(followed) >= notes.MAX_MODELS:
            return False
        if self.registry.move_if_repeating(member, model, step):
            self.event(EventKind.WATCHED_AGAIN, {"model": model}, member)
        return True

    def _add(self, entry: Entry, payload: Bytes = b"", rows: int = 1) -> None:
        self._items.append(Item(entry, payload))
        self.weight += len(payload) + rows * _ROW_WEIGHT


def _without_file(row: IncidentRow, why: str) -> IncidentRow:
    return replace(row, reason=notes.not_saved(row.reason, why))
