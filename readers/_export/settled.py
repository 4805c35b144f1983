"""How much of a live run is complete. A dashboard cannot take a point back, so it gets no more."""

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._export.dashboard import Track
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import StepStatus

_LEAVING = (EventKind.RANK_CLOSED, EventKind.RANK_LOST)
_COMING = (EventKind.RANK_JOINED, EventKind.RANK_RETURNED)


def last_settled_step(source: Source, track: Track, first_step: int) -> int:
    """The last step that every rank has reported, from `first_step` on.

    Its update may have more passes to come. The updates before that one are complete.
    """
    where = select(attempt=track.attempt, model=track.model, step=slice(first_step, None))
    # A rank's metrics come last, so they say how far it is. Older runs have none.
    last = _last_steps(source, "steps", where) | _last_steps(source, "metrics", where)
    gone = _ranks_gone(source, track.attempt)
    present = [step for rank, step in last.items() if rank not in gone]
    settled = min(present, default=max(last.values(), default=first_step))
    return min([settled, *_steps_that_wait(source, where)])


def _last_steps(source: Source, table: str, where: Where) -> dict[int, int]:
    """Each rank's last step in a table."""
    last: dict[int, int] = {}
    for batch in source.scan(table, where, ["rank", "step"]):
        for rank, step in batch.to_pandas().groupby("rank")["step"].max().items():
            last[rank] = max(int(step), last.get(rank, 0))
    return last


def _ranks_gone(source: Source, attempt: int) -> set[int]:
    """The ranks that have closed or were lost, and so are not waited for."""
    gone: set[int] = set()
    events = source.read("events", select(attempt=attempt), ["time", "rank", "kind"])
    for event in events.sort_by("time").to_pylist():
        if event["kind"] in _LEAVING:
            gone.add(event["rank"])
        elif event["kind"] in _COMING:
            gone.discard(event["rank"])
    return gone


def _steps_that_wait(source: Source, where: Where) -> list[int]:
    """The stored steps that lack a rank for which the sidecar still waits."""
    rows = source.read("steps", where, ["step", "world_size", "status"]).to_pandas()
    steps = rows.groupby("step").agg(ranks=("step", "size"), world_size=("world_size", "max"))
    partial = [int(step) for step in steps.index[steps["ranks"] < steps["world_size"]]]
    if not partial:
        return []
    sealed = source.distinct("aggregate", "step", where | select(step=slice(partial[0], None)))
    last_sealed = max(map(int, sealed), default=-1)
    stored = set(rows["step"][rows["status"] == StepStatus.STORED])
    return [step for step in partial if step > last_sealed and step in stored]
