"""A summary of every row of a model's `stats`, in memory that does not grow with the run.

Training is cut into a fixed number of spans, each a single step until the run outgrows that
number. A span keeps only its peak, so the result does not depend on the order of the rows.
"""

import sys
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidecar.readers._data.select import Where, integers
from sidecar.readers._data.series import Floats, Ints, SignalIndex, run_starts
from sidecar.readers._data.source import Source, by_model, join_batches
from sidecar.readers._data.timeline import AttemptSteps, Timeline, pack_steps, read_timeline
from sidecar.terms.signals import Group, group_of, reaches_weights

_SPANS = 2048
_RANK_SPANS = 128
_KEYS = ["attempt", "step", "rank", "model", "site", "signal"]
_COUNTS = ["count", "nonfinite", "clipped", "forward_nonfinite"]
_ROWS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Clipped:
    """The share of a signal's recorded elements that rules changed."""

    model: str
    site: str
    signal: str
    share: float


@dataclass
class Peaks:
    """The greatest `l2` of a site at any timestep, by span."""

    l2: Floats
    place: Ints
    """For each span, the peak's step and rank."""
    by_rank: Floats
    """`[ranks, spans]`, in coarser spans; -1 where a rank has no finite gradient."""


@dataclass
class StatsSummary:
    """What one pass over a model's rows found."""

    timeline: Timeline
    rows: int = 0
    first_nonfinite: int | None = None
    """The first step with a NaN or an infinity that is no routine overflow."""
    forward_nonfinite: set[int] = field(default_factory=set)
    """The steps whose forward state was not finite."""
    last: dict[str, int] = field(default_factory=dict)
    """The last step of each site, in the model's order."""
    elements: dict[tuple[str, str], NDArray[np.float64]] = field(default_factory=dict)
    """By site and signal: elements clipped, and elements in all."""
    _peaks: dict[tuple[str, bool], Peaks] = field(default_factory=dict)
    """By site, and by whether the signals are its state."""

    def peaks(self, site: str) -> Peaks | None:
        """The peaks of a site's state, or of its other signals if the state was not recorded."""
        return self._peaks.get((site, True)) or self._peaks.get((site, False))

    def clipped(self) -> list[Clipped]:
        """The signals in which a rule changed at least one element."""
        return [
            Clipped(self.timeline.model, site, signal, float(clipped / count))
            for (site, signal), (clipped, count) in self.elements.items()
            if clipped
        ]

    @property
    def rows_per_step(self) -> float:
        return self.rows / max(len(self.timeline.stored), 1)

    def rank_steps(self) -> AttemptSteps:
        """The first step of each of the spans of `Peaks.by_rank`."""
        stored = self.timeline.stored
        spans = min(_RANK_SPANS, len(stored))
        return stored[-(-np.arange(spans) * len(stored) // spans)]

    def add(self, batch: pa.RecordBatch) -> None:
        """Takes in a batch of rows that `_over_timesteps` has reduced."""
        signal_index = SignalIndex()
        codes = signal_index.encode(batch)
        names = list(signal_index.numbers)
        attempt_steps = pack_steps(batch)
        self.rows += int(integers(batch["rows"]).sum())
        not_routine = ~np.isin(attempt_steps, self.timeline.routine)
        real = not_routine & np.array([reaches_weights(signal) for _, signal in names])[codes]
        self._note_nonfinite(batch, attempt_steps, real)
        self._note_sites(batch, names, codes, np.where(not_routine, attempt_steps, -1))
        self._note_peaks(batch, names, codes, attempt_steps, np.flatnonzero(real))

    def _note_sites(
        self,
        batch: pa.RecordBatch,
        names: list[tuple[str, str]],
        codes: Ints,
        attempt_steps: AttemptSteps,
    ) -> None:
        """Updates `last` and `elements`. `codes` gives each row's index in `names`."""
        last = np.full(len(names), -1)
        np.maximum.at(last, codes, attempt_steps)
        clipped = np.bincount(codes, integers(batch["clipped"]))
        count = np.bincount(codes, integers(batch["count"]))
        for code, (site, signal) in enumerate(names):
            self.last[site] = max(int(last[code]), self.last.get(site, -1))
            sums = self.elements.setdefault((site, signal), np.zeros(2))
            sums += (clipped[code], count[code])

    def _note_peaks(
        self,
        batch: pa.RecordBatch,
        names: list[tuple[str, str]],
        codes: Ints,
        attempt_steps: AttemptSteps,
        rows: Ints,
    ) -> None:
        """Splits `rows` by site, and into state and other signals, and updates each one's peaks."""
        kinds = [(site, group_of(signal) == Group.STATE) for site, signal in names]
        distinct = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        owners = np.array([distinct[kind] for kind in kinds], np.int32)[codes[rows]]
        order = np.argsort(owners, kind="stable")
        parts = np.split(rows[order], np.searchsorted(owners[order], np.arange(1, len(distinct))))
        l2 = np.nan_to_num(batch["l2"].to_numpy())
        l2[(l2 == 0) & (integers(batch["nonfinite"]) > 0)] = -1  # no gradient, not a zero one
        place = attempt_steps, integers(batch["rank"])
        for kind, part in zip(distinct, parts, strict=True):
            if len(part):
                self._raise_peaks(kind, l2[part], [column[part] for column in place])

    def _note_nonfinite(
        self, batch: pa.RecordBatch, attempt_steps: AttemptSteps, real: NDArray[np.bool_]
    ) -> None:
        """Updates `first_nonfinite`."""
        # No loss scale touches the forward pass, so a NaN there is never routine.
        forward = integers(batch["forward_nonfinite"]) > 0
        self.forward_nonfinite.update(np.unique(attempt_steps[forward]).tolist())
        bad = forward | (real & (integers(batch["nonfinite"]) > 0))
        if bad.any():
            first = int(attempt_steps[bad].min())
            if self.first_nonfinite is None or first < self.first_nonfinite:
                self.first_nonfinite = first

    def _raise_peaks(self, kind: tuple[str, bool], l2: Floats, place: list[Ints]) -> None:
        """Keeps the greatest `l2` in each span. `place` has the columns of `Peaks.place`."""
        stored = self.timeline.stored
        spans, rank_spans = min(_SPANS, len(stored)), min(_RANK_SPANS, len(stored))
        if kind not in self._peaks:
            self._peaks[kind] = Peaks(
                np.zeros(spans), np.zeros((spans, 2), np.int64), np.zeros((0, rank_spans))
            )
        peaks = self._peaks[kind]
        attempt_steps, ranks = place
        index = np.minimum(np.searchsorted(stored, attempt_steps), len(stored) - 1)

        span = index * spans // len(stored)
        np.maximum.at(peaks.l2, span, l2)
        top = np.flatnonzero(l2 == peaks.l2[span])
        peaks.place[span[top]] = np.stack([column[top] for column in place], axis=1)

        if (more := int(ranks.max()) + 1 - len(peaks.by_rank)) > 0:
            peaks.by_rank = np.pad(peaks.by_rank, ((0, more), (0, 0)), constant_values=-1)
        cell = ranks.astype(np.int64) * rank_spans + index * rank_spans // len(stored)
        np.maximum.at(peaks.by_rank.reshape(-1), cell, l2)


def summarise_stats(source: Source, where: Where) -> list[StatsSummary]:
    """Summarises each model that `where` chooses."""
    source.check_names("steps", where)
    models = source.distinct("steps", "model", where)
    found = {model: StatsSummary(read_timeline(source, model, where)) for model in models}
    reduced = source.scan(
        "stats", where, [*_KEYS, *_COUNTS, "l2"], "Reading every step", _over_timesteps
    )
    for batch in join_batches(reduced, _ROWS_AT_ONCE):
        for model, rows in by_model(batch):
            found[model].add(rows)
    return list(found.values())


def _over_timesteps(batch: pa.RecordBatch) -> pa.RecordBatch:
    """One row for each signal of a record: its greatest `l2`, and the sums of its counts."""
    keys = batch.select(_KEYS)
    starts = run_starts(*(getattr(column, "indices", column).to_numpy() for column in keys.columns))
    columns = dict(zip(_KEYS, keys.take(pa.array(starts)).columns, strict=True))
    columns["l2"] = np.fmax.reduceat(batch["l2"].to_numpy(zero_copy_only=False), starts)
    for name in _COUNTS:
        columns[name] = np.add.reduceat(integers(batch[name]), starts)
    return pa.record_batch(columns | {"rows": np.diff(starts, append=batch.num_rows)})


def ratio(above: Floats, below: Floats) -> Floats:
    """Divides peaks, giving the largest float in place of infinity, which JSON lacks."""
    with np.errstate(over="ignore"):
        return np.minimum(above / below, sys.float_info.max)
