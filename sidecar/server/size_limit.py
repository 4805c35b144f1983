"""`--max-size`: how a run of any length stays under a limit without deleting anything.

The tables get three quarters of the limit. Once half of that is used, the run records half as
often. It halves its rate again when 4/5, 4/6, 4/7 and so on of the other half are left. So each
stage lasts almost twice as long as the one before, and their bytes add up to less than the limit
however long the job runs. The last quarter is for incidents and the journal.
"""

import math
from typing import NamedTuple

from sidecar.terms.incidents import IncidentKind

_TABLES, _SAVED_FILES, _JOURNAL = 0.75, 0.15, 0.02
_FIRST_STAGE, _LAST_STAGE = 0.5, 30
_COMPRESSION = 4  # about what the journal's rows shrink by in Parquet
_SLACK = 60_000  # run.json, the last events, and the footers of one set of files
_LEAST_JOURNAL = 20_000


class Usage(NamedTuple):
    """The bytes in a run's folder."""

    tables: int = 0
    saved: int = 0
    journal: int = 0


class SizeLimit:
    """A run's limit, and what its usage means for recording."""

    def __init__(self, max_size: int | None, is_fixed: bool = False) -> None:
        """If `is_fixed`, the limit is the one that `sidecar serve` was given, and not the job's."""
        self.max_size, self._is_fixed = max_size, is_fixed
        self.usage = Usage()

    def follow_job(self, max_size: int | None) -> None:
        """Takes the limit that the job was started with."""
        if not self._is_fixed:
            self.max_size = max_size

    @property
    def left_for_tables(self) -> float:
        return _TABLES * (self.max_size or math.inf) - self.usage.tables

    @property
    def thinning(self) -> int:
        """How many times less often than at first the run is to record: 1, 2, 4 and so on."""
        used = (self.usage.tables + self.usage.journal / _COMPRESSION) / (
            _TABLES * (self.max_size or math.inf)
        )
        if used < _FIRST_STAGE:
            return 1
        left = max((1 - used) / (1 - _FIRST_STAGE), 1e-9)
        return 1 << min(int(4 / left) - 3, _LAST_STAGE)

    @property
    def journal_bytes(self) -> float:
        """How much the journal may gain before it must become files."""
        return max(_JOURNAL * (self.max_size or math.inf), _LEAST_JOURNAL)

    def has_room(self, pending: int) -> bool:
        """Whether the journal may take more bytes. For a moment it exists twice, also as files."""
        tables, saved, journal = self.usage
        return tables + saved + 2 * (journal + pending) + _SLACK <= (self.max_size or math.inf)

    def has_room_to_save(self, size: int, kind: IncidentKind) -> bool:
        """Whether an incident's file may be saved. Spikes leave half of the room to NaNs."""
        limit = self.max_size or math.inf
        share = _SAVED_FILES * limit / (2 if kind == IncidentKind.SPIKE else 1)
        return self.usage.saved + size <= share and self.has_room(size // 2)
