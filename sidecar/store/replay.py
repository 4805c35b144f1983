"""From a journal to rows. Files and a live reader's tail both come from here, so they agree."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

import pyarrow as pa

from sidecar.protocol.record import Layout
from sidecar.store.columns import Columns
from sidecar.store.entries import Entry, Item, RecordItem, Sealed, State, Stored
from sidecar.store.tables import TABLES

_ROWS_AT_ONCE = 1 << 15  # bounds the temporary arrays, and keeps them in the cache


class Replay:
    """Sorts journal entries into sealed steps, waiting steps and the rest, and makes their rows."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.state: dict[str, bytes] = {}
        self.sealed: dict[tuple[int, str], int] = {}
        self._waiting: dict[tuple[int, str], dict[int, list[RecordItem]]] = defaultdict(dict)
        self._steps: list[list[RecordItem]] = []
        self._late: list[RecordItem] = []
        self._others: dict[type, list[Entry]] = defaultdict(list)
        for entry, payload in items:
            if isinstance(entry, Stored):
                self._add(RecordItem(entry, payload))
            elif isinstance(entry, Sealed):
                self._seal((entry.attempt, entry.model), entry.step)
            elif isinstance(entry, State):
                self.state[entry.key] = entry.value
            else:
                self._others[type(entry)].append(entry)

    def waiting(self) -> list[RecordItem]:
        """The records whose steps are not sealed yet."""
        return [
            each for steps in self._waiting.values() for step in steps.values() for each in step
        ]

    def seal_all(self) -> None:
        """Seals every step that still waits, with the ranks that have come."""
        for series, steps in self._waiting.items():
            if steps:
                self._seal(series, max(steps))

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        """Every row, some thousands at a time, with the name of its table."""
        for records in _batches(self._steps):
            columns_of = cache(partial(Columns, records))
            for table in TABLES.values():
                if table.from_sealed_steps is not None:
                    yield table.name, table.from_sealed_steps(columns_of(table.layout))
            fresh = [item for item in records if not item.entry.carried]
            if len(fresh) < len(records):
                columns_of = cache(partial(Columns, fresh))
            yield from _rank_rows(columns_of)
        unsealed = [item for item in (*self._late, *self.waiting()) if not item.entry.carried]
        for records in _batches([item] for item in unsealed):
            yield from _rank_rows(cache(partial(Columns, records)))
        for table in TABLES.values():
            for kind, make_rows in table.from_entries.items():
                if entries := self._others.get(kind):
                    yield table.name, make_rows(entries)

    def tables(self) -> dict[str, pa.Table]:
        """Every row, by the name of its table."""
        parts = {name: [table.schema.empty_table()] for name, table in TABLES.items()}
        for name, piece in self.pieces():
            parts[name].append(piece)
        return {name: pa.concat_tables(tables) for name, tables in parts.items()}

    def _add(self, item: RecordItem) -> None:
        entry = item.entry
        if entry.late:
            self._late.append(item)
        else:
            steps = self._waiting[entry.attempt, entry.record.model]
            steps.setdefault(entry.record.step, []).append(item)

    def _seal(self, series: tuple[int, str], last: int) -> None:
        """Ends the wait of one attempt's and model's steps up to `last`."""
        self.sealed[series] = last
        steps = self._waiting[series]
        for step in sorted(step for step in steps if step <= last):
            self._steps.append(sorted(steps.pop(step), key=lambda item: item.entry.rank))


def _rank_rows(columns_of: Callable[[Layout], Columns]) -> Iterator[tuple[str, pa.Table]]:
    """The rows that each record gives alone, whatever the other ranks sent."""
    for table in TABLES.values():
        if table.from_records is not None:
            yield table.name, table.from_records(columns_of(table.layout))


def _batches(groups: Iterable[Sequence[RecordItem]]) -> Iterator[list[RecordItem]]:
    """Joins groups of records into batches of some thousands of rows, and splits no group."""
    batch: list[RecordItem] = []
    count = 0
    for group in groups:
        batch += group
        count += sum(block.rows for item in group for block in item.entry.record.blocks)
        if count >= _ROWS_AT_ONCE:
            yield batch
            batch, count = [], 0
    if batch:
        yield batch
