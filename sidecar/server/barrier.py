"""Holds each step until all ranks have sent it. It is then *sealed*: its aggregate is written."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from sidecar.protocol.record import Record
from sidecar.server.ranks import RankRegistry, RankState
from sidecar.store.entries import Sealed
from sidecar.store.replay import Replay
from sidecar.terms.signals import is_share

_WAITING_BYTES = 256 << 20
_ALWAYS_WAITING = 2  # steps of a model that may wait however large they are
_RECORD_LAG = 16  # steps by which a record may come after a row of its rank
_REOPEN_WAIT = 2.0  # a rank that has closed may be about to watch again

_Series = tuple[int, str]


class StepBarrier:
    """The steps that wait for other ranks' records, by attempt and model. No rank waits for it."""

    def __init__(self, replay: Replay, registry: RankRegistry, wait: float) -> None:
        self.closed_at: dict[str, float] = {}
        """When each stream closed, by its name."""
        self._registry, self._wait = registry, wait
        self._sealed = dict(replay.sealed)
        self._since: dict[_Series, dict[int, float]] = defaultdict(dict)
        self._bytes: dict[tuple[_Series, int], int] = defaultdict(int)
        for entry, _ in replay.waiting():
            self.expect(entry.attempt, entry.record, 0.0)

    def expect(self, attempt: int, record: Record, now: float) -> bool:
        """Notes a record. Returns False if it is too late for its aggregate."""
        series = attempt, record.model
        if record.step <= self._sealed.get(series, -1):
            return False
        self._since[series].setdefault(record.step, now)
        self._bytes[series, record.step] += _weight(record)
        return True

    def newest(self, attempt: int, model: str) -> int:
        """The highest step of which any rank's record has come."""
        series = attempt, model
        return max(self._since.get(series, ()), default=self._sealed.get(series, -1))

    def ranks_have_caught_up(self) -> bool:
        """Whether every running rank has reported the newest step that waits."""
        for (attempt, model), since in self._since.items():
            members = self._registry.sharing(attempt, model)
            running = {member.rank for member in members if member.status == "open"}
            if _passed_by(members, model, running) < max(since):
                return False
        return True

    def due(self, now: float) -> Iterator[Sealed]:
        """Seals the steps that all ranks have passed, that waited too long, or that overfill."""
        excess = sum(self._bytes.values()) - _WAITING_BYTES
        for series, since in list(self._since.items()):
            passed = self._passed_by_all(*series, now)
            ready = [s for s, first in since.items() if s <= passed or now - first > self._wait]
            last = max(ready, default=-1)
            steps = sorted(since)
            for index, step in enumerate(steps):
                if step > last and (excess <= 0 or len(steps) - index <= _ALWAYS_WAITING):
                    break
                excess -= self._bytes.pop((series, step))
                del since[step]
                last = max(last, step)
            if not since:
                del self._since[series]
            if last >= 0:
                self._sealed[series] = last
                yield Sealed(*series, last)

    def _passed_by_all(self, attempt: int, model: str, now: float) -> float:
        """The highest step that every rank has reported, or never will."""
        members = self._registry.sharing(attempt, model)
        if members and len({member.rank for member in members}) < members[0].sharing(model):
            return -1
        present = {member.rank for member in members if not self._has_left(member, now)}
        return _passed_by(members, model, present)

    def _has_left(self, member: RankState, now: float) -> bool:
        if member.status == "closed":
            return now - self.closed_at.get(member.name, 0.0) >= _REOPEN_WAIT
        return member.status == "lost"


def _passed_by(members: list[RankState], model: str, present: set[int]) -> float:
    """The highest step that each of the `present` ranks has reported, as stored or dropped."""
    reported: dict[int, int] = {}
    for member in members:
        # Only some ranks may have a record of an incident. The others' metrics show them pass it.
        passed = max(member.last.get(model, -1), member.reached.get(model, -1) - _RECORD_LAG)
        reported[member.rank] = max(reported.get(member.rank, -1), passed)
    return min((reported[rank] for rank in present), default=inf)


def _weight(record: Record) -> int:
    """About the bytes that the journal carries along while the record waits."""
    names = sum(len(block.site) + len(block.signal) for block in record.blocks)
    if any(block.values is not None and is_share(block.signal) for block in record.blocks):
        return names + record.size
    return names + 1024 + sum(block.size for block in record.blocks)
