"""Holds each step until all ranks have sent it. It is then *sealed*: its aggregate is written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import inf

from sidecar.protocol.record import Record
from sidecar.server.ranks import RankRegistry, RankState
from sidecar.store.entries import Sealed
from sidecar.store.replay import Replay
from sidecar.terms.signals import is_share

_WAITING_BYTES = 256 << 20
_ALWAYS_WAITING = 2  # steps of a model that may wait however large they are
_RECORD_LAG = 16  # steps by which a record may come after a row of its rank

_Series = tuple[int, str]


class StepBarrier:
    """The steps that wait for other ranks' records, by attempt and model. No rank waits for it."""

    def __init__(self, replay: Replay, wait: float) -> None:
        self._wait = wait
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

    def awaits_a_running_rank(self, registry: RankRegistry) -> bool:
        """Whether a waiting step has yet to be reported by a rank whose stream is open."""
        for (attempt, model), since in self._since.items():
            members = registry.sharing(attempt, model)
            if _passed_by_those(members, model, lambda m: m.status != "open") < max(since):
                return True
        return False

    def due(
        self, registry: RankRegistry, has_left: Callable[[RankState], bool], now: float
    ) -> Iterator[Sealed]:
        """Seals the steps that all ranks have passed, that waited too long, or that overfill."""
        excess = sum(self._bytes.values()) - _WAITING_BYTES
        for series, since in list(self._since.items()):
            passed = _passed_by_all(registry.sharing(*series), series[1], has_left)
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


def _passed_by_all(
    members: list[RankState], model: str, has_left: Callable[[RankState], bool]
) -> float:
    """The highest step that every rank has reported, as stored or dropped, or never will."""
    if members and len({member.rank for member in members}) < members[0].sharing(model):
        return -1
    return _passed_by_those(members, model, has_left)


def _passed_by_those(
    members: list[RankState], model: str, has_left: Callable[[RankState], bool]
) -> float:
    """The highest step that every rank which has joined and not left has reported."""
    reported: dict[int, int] = {}
    present = set()
    for member in members:
        # Only some ranks may have a record of an incident. The others' metrics show them pass it.
        passed = max(member.last.get(model, -1), member.reached.get(model, -1) - _RECORD_LAG)
        reported[member.rank] = max(reported.get(member.rank, -1), passed)
        if not has_left(member):
            present.add(member.rank)
    return min((reported[rank] for rank in present), default=inf)


def _weight(record: Record) -> int:
    """About the bytes that the journal carries along while the record waits."""
    names = sum(len(block.site) + len(block.signal) for block in record.blocks)
    if any(block.values is not None and is_share(block.signal) for block in record.blocks):
        return names + record.size
    return names + 1024 + sum(block.size for block in record.blocks)
