"""What a rank keeps while its ring is full. However long that lasts, it takes little memory."""

from collections import deque
from dataclasses import asdict, dataclass

from msgspec.structs import replace

from sidecar.client.describe import event_note
from sidecar.client.ring_writer import USUAL_SHARE, RingWriter
from sidecar.protocol import notes
from sidecar.protocol.notes import DropNote, EventNote, Note, encode_frame
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import DropReason

_DETAILED = 1000  # notes that are kept as they are; beyond them, drops merge and events are counted


class Backlog:
    """A queue of notes. When it is long, drops merge into ranges and events are only counted."""

    def __init__(self) -> None:
        self.notes: deque[list[Note]] = deque()  # in boxes, so that a range can grow in place
        self._ranges: dict[str, list[Note]] = {}
        self._omitted: list[Note] | None = None
        self._omitted_count = 0

    def add(self, note: Note) -> None:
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

    def flush(self, ring_writer: RingWriter, share: float = USUAL_SHARE) -> bool:
        """Moves notes to the ring. Returns whether all went."""
        while self.notes:
            box = self.notes[0]
            if ring_writer.append(encode_frame(box[0]), share) is None:
                return False
            self.notes.popleft()
            if box is self._omitted:
                self._omitted, self._omitted_count = None, 0
            elif isinstance(box[0], DropNote) and self._ranges.get(box[0].model) is box:
                del self._ranges[box[0].model]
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


@dataclass(slots=True)
class _Gap:
    """The detail of a `rows_omitted` event."""

    table: str
    model: str
    first_step: int
    last_step: int
    count: int = 0


class OmittedRows:
    """Counts the rows of `metrics` and `incidents` that had no room, to report in an event."""

    def __init__(self) -> None:
        self.gaps: dict[tuple[str, str], _Gap] = {}

    def add(self, table: str, model: str, step: int) -> None:
        """Counts one row that was left out."""
        gap = self.gaps.setdefault((table, model), _Gap(table, model, step, step))
        gap.first_step, gap.last_step = min(gap.first_step, step), max(gap.last_step, step)
        gap.count += 1

    def rows(self, table: str) -> int:
        """The rows of a table that are counted here, and in no event yet."""
        return sum(gap.count for gap in self.gaps.values() if gap.table == table)

    def flush(self, ring_writer: RingWriter, share: float) -> bool:
        """Moves the counts to the ring as events. Returns whether all went."""
        for key, gap in list(self.gaps.items()):
            event = event_note(EventKind.ROWS_OMITTED, asdict(gap), gap.first_step)
            if ring_writer.append(encode_frame(event), share) is None:
                return False
            del self.gaps[key]
        return True
