"""Tracks the job that a run belongs to, and groups the job's ranks into attempts.

Each restart of the job is a new attempt. A member is one stream of records from one rank.
"""

from collections import defaultdict
from typing import Literal

import msgspec

from sidecar.protocol.notes import Identity, ProtocolError
from sidecar.store.entries import State
from sidecar.terms.reasons import RefusalReason


class RankState(msgspec.Struct, array_like=True):
    """One stream of one rank, and how far it has been read. It is journalled with its records."""

    name: str
    rank: int
    world_size: int
    host: str
    process: str
    generation: str
    attempt: int = -1
    position: int = 0
    status: Literal["open", "closed", "lost"] = "open"
    last: dict[str, int] = {}
    """The highest chosen step of each model."""
    reached: dict[str, int] = {}
    """The highest step of each model that has a row in `metrics` or `incidents`."""
    subgroups: dict[str, int] = {}
    """For each model that only some ranks share, their number."""
    thinned_metrics: int = 0
    omitted_events: int = 0
    """The rows of `metrics` and of `events` that the size limit has left out."""

    def sharing(self, model: str) -> int:
        """The number of ranks that share a model."""
        return self.subgroups.get(model, self.world_size)

    def highest(self, model: str) -> int:
        """The highest step of a model in any table, or -1."""
        return max(self.last.get(model, -1), self.reached.get(model, -1))

    def state(self) -> State:
        """The journal entry from which a later sidecar restores this member."""
        return State(f"stream/{self.name}", msgspec.msgpack.encode(self))


class _Run(msgspec.Struct, array_like=True):
    """The run's job, and the earliest attempt that a new stream may join."""

    job: str | None = None
    first_open_attempt: int = 0


class RankRegistry:
    """The run's members, by name and by attempt."""

    def __init__(self, state: dict[str, bytes], any_job: bool) -> None:
        """Restores the registry from the journal's state.

        `any_job` turns off the check of job names. A private sidecar sets it, because its ranks
        were already checked when they looked it up.
        """
        self._any_job = any_job
        self._run = msgspec.msgpack.decode(state["run"], type=_Run) if "run" in state else _Run()
        self.members: dict[str, RankState] = {}
        self.attempts: dict[int, list[RankState]] = defaultdict(list)
        self._by_rank: dict[int, list[RankState]] = defaultdict(list)
        for key, value in state.items():
            if key.startswith("stream/"):
                member = msgspec.msgpack.decode(value, type=RankState)
                self._add(member)
                self.attempts[member.attempt].append(member)

    @property
    def job(self) -> str | None:
        return self._run.job

    @property
    def latest_attempt(self) -> int:
        return max(self.attempts, default=-1)

    def state(self) -> State:
        """The journal entry from which a later sidecar restores the job and first open attempt."""
        return State("run", msgspec.msgpack.encode(self._run))

    def sharing(self, attempt: int, model: str) -> list[RankState]:
        """The members whose steps of a model are aggregated together."""
        members = self.attempts[attempt]
        return [member for member in members if model in member.subgroups] or members

    def resume(self) -> None:
        """Makes the next stream begin a new attempt, and lets it bring a new job name."""
        self._run = _Run(None, self.latest_attempt + 1)

    def admit(self, name: str, who: Identity) -> RankState:
        """Adds a stream to an attempt. Raises ProtocolError for a wrong rank or another job."""
        if who.rank >= who.world_size:
            raise ProtocolError(f"rank {who.rank} in a world of {who.world_size}")
        if self.job not in (None, who.job) and not self._any_job:
            raise ProtocolError(
                f"this run holds job {self.job!r}, and not {who.job!r}. Serve another folder, or "
                "give that name as --job (job= in Python) if this is the same job",
                RefusalReason.JOB,
            )
        self._run.job = self.job or who.job
        member = RankState(name, who.rank, who.world_size, who.host, who.process, who.generation)
        self._add(member)
        self._assign(member, self._run.first_open_attempt)
        return member

    def move_if_repeating(self, member: RankState, model: str, step: int) -> bool:
        """Moves a member to a later attempt if it repeats its rank's steps. Returns if it did.

        That happens when a process watches a model again, and so counts its steps afresh. `step`
        is the first that the member reports of the model.
        """
        moved = False
        while any(
            other is not member and other.attempt == member.attempt and other.highest(model) >= step
            for other in self._by_rank[member.rank]
        ):
            self.attempts[member.attempt].remove(member)
            self._assign(member, member.attempt + 1)
            moved = True
        return moved

    def _add(self, member: RankState) -> None:
        self.members[member.name] = member
        self._by_rank[member.rank].append(member)

    def _assign(self, member: RankState, least: int) -> None:
        """Puts a member in the attempt of its process, or else the latest one, or else a new one.

        Attempts numbered below `least` are not considered.
        """
        others = (each for each in self._by_rank[member.rank] if each is not member)
        own = max((each.attempt for each in others if each.process == member.process), default=-1)
        for attempt in (own, self.latest_attempt):
            if attempt >= least and all(_agree(member, other) for other in self.attempts[attempt]):
                break
        else:
            attempt = max(self.latest_attempt + 1, least)
        member.attempt = attempt
        self.attempts[attempt].append(member)


def _agree(one: RankState, other: RankState) -> bool:
    """Whether two streams can be of the same attempt."""
    if one.world_size != other.world_size:
        return False
    if one.process == other.process:
        return one.rank == other.rank
    # Restart counts are kept per host, so they can be compared only within one.
    return one.rank != other.rank and (one.host != other.host or one.generation == other.generation)
