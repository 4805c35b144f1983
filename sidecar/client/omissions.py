"""Counts the rows of `metrics` and `incidents` for which a rank had no room."""

from dataclasses import asdict, dataclass

from sidecar.client.describe import notice
from sidecar.client.outbox import Outbox
from sidecar.protocol.notes import encode_frame
from sidecar.terms.events import EventKind


@dataclass(slots=True)
class _Gap:
    """The detail of a `rows_omitted` event."""

    table: str
    model: str
    first_step: int
    last_step: int
    count: int = 0


class Omissions:
    """One count for each table and model, which becomes an event when there is room again."""

    def __init__(self) -> None:
        self._gaps: dict[tuple[str, str], _Gap] = {}

    def __len__(self) -> int:
        return len(self._gaps)

    def add(self, table: str, model: str, step: int) -> None:
        """Counts one row that was left out."""
        gap = self._gaps.setdefault((table, model), _Gap(table, model, step, step))
        gap.first_step, gap.last_step = min(gap.first_step, step), max(gap.last_step, step)
        gap.count += 1

    def rows(self, table: str) -> int:
        """The rows of a table that are counted here, and in no event yet."""
        return sum(gap.count for gap in self._gaps.values() if gap.table == table)

    def flush(self, outbox: Outbox, share: float) -> bool:
        """Moves the counts to the ring as events. Returns whether all went."""
        for key, gap in list(self._gaps.items()):
            event = notice(EventKind.ROWS_OMITTED, asdict(gap), gap.first_step)
            if outbox.append(encode_frame(event), share) is None:
                return False
            del self._gaps[key]
        return True
