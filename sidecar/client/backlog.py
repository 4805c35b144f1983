"""What a rank keeps while its ring is full. However long that lasts, it takes little memory."""

from collections import deque
from dataclasses import asdict, dataclass

from msgspec.structs import replace

from sidecar.client.describe import event_note
from sidecar.client.ring_writer import INCIDENT_SHARE, METRICS_SHARE, USUAL_SHARE, RingWriter
from sidecar.protocol import notes
from sidecar.protocol.notes import DropNote, EventNote, Note, encode_frame
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import DropReason

_DETAILED = 1000  # notes that are kept as they are


@dataclass(slots=True)
class _Gap:
    """The detail of a `rows_omitted` event."""

    table: str
    model: str
    first_step: int
    last_step: int
    count: int = 0


class Backlog:
    """All that waits for room in the ring, in the order in which it will go there."""

    def __init__(self) -> None:
        self.incidents: deque[bytes] = deque()  # as frames
        self.notes: deque[list[Note]] = deque()  # in boxes, so that a range can grow in place
        self.gaps: dict[tuple[str, str], _Gap] = {}
        """The rows of `metrics` and `incidents` that were left out, by table and model."""
        self.close: notes.Close | None = None
        self._ranges: dict[str, list[Note]] = {}
        self._omitted: list[Note] | None = None
        self._omitted_count = 0

    def is_empty(self) -> bool:
        return not (self.incidents or self.notes or self.gaps or self.close)

    def add(self, note: Note) -> None:
        """Queues a note. In a long queue, drops merge into ranges and events are only counted."""
        box = [note]
        if len(self.notes) < _DETAILED:
            self._ranges.clear()
        elif isinstance(note, DropNote):
            if self._merge(note):
                return
            self._ranges[note.model] = box
        elif isinstance(note, EventNote):
            self._omitted_count += 1
            box[0] = EventNote(
                note.time, None, EventKind.EVENTS_OMITTED, f'{{"count":{self._omitted_count}}}'
            )
            if self._omitted is not None:
                self._omitted[0] = box[0]
                return
            self._omitted = box
        self.notes.append(box)

    def omit(self, table: str, model: str, step: int) -> None:
        """Counts a row that was left out, to report in an event."""
        gap = self.gaps.setdefault((table, model), _Gap(table, model, step, step))
        gap.first_step, gap.last_step = min(gap.first_step, step), max(gap.last_step, step)
        gap.count += 1

    def flush(self, ring_writer: RingWriter, has_ended: bool = False) -> bool:
        """Moves what fits to the ring. Returns whether all of `notes` went."""
        while self.incidents and ring_writer.append(self.incidents[0], INCIDENT_SHARE) is not None:
            self.incidents.popleft()
        share = INCIDENT_SHARE if has_ended else USUAL_SHARE  # no incident can come any more
        while self.notes:
            box = self.notes[0]
            if ring_writer.append(encode_frame(box[0]), share) is None:
                return False
            self.notes.popleft()
            if box is self._omitted:
                self._omitted, self._omitted_count = None, 0
            elif isinstance(box[0], DropNote) and self._ranges.get(box[0].model) is box:
                del self._ranges[box[0].model]
        # A gap is reported when it is over, or there would be an event for each row.
        if self.gaps and (has_ended or ring_writer.has_room(notes.MAX_NAME, METRICS_SHARE)):
            for key, gap in list(self.gaps.items()):
                event = event_note(EventKind.ROWS_OMITTED, asdict(gap), gap.first_step)
                if ring_writer.append(encode_frame(event), share) is None:
                    break
                del self.gaps[key]
        last = None if self.incidents or self.gaps else self.close
        if last and ring_writer.append(encode_frame(last), share) is not None:
            self.close = None
        return True

    def steps(self) -> int:
        """The number of dropped steps that wait."""
        return sum(note.count for [note] in self.notes if isinstance(note, DropNote))

    def _merge(self, drop: DropNote) -> bool:
        """Extends the model's latest range of drops by this one. Returns whether it could."""
        box = self._ranges.get(drop.model)
        if box is None or not isinstance(last := box[0], DropNote) or last.count == notes.MAX_DROPS:
            return False
        stride = drop.step - last.step if last.count == 1 else last.stride
        if not 1 <= stride <= notes.MAX_STRIDE or drop.step != last.step + last.count * stride:
            return False
        # The ring is full, so that is a true reason for every one of these steps.
        reason = drop.reason if drop.reason == last.reason else DropReason.RING_FULL
        merged = replace(
            last,
            stride=stride,
            count=last.count + 1,
            reason=reason,
            time=None,
            update=None,
            micro=None,
        )
        if merged.repeated > notes.MAX_DROP_NAMES:
            return False
        box[0] = merged
        return True
