"""A summary of every row of a model's `stats`, and the ranks that stand out in it.

Its memory does not grow with the run. Training is cut into a fixed number of spans, each a single
step until the run outgrows that number. A span keeps only its peak, so the result does not depend
on the order of the rows.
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

_ODD_RANK = 3.0  # times the median rank's gradient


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
        self.rows += int(integers(batch["rows"]).sum())
        steps, ranks = pack_steps(batch), integers(batch["rank"])
        count, nonfinite, clipped, forward_nonfinite = (integers(batch[name]) for name in _COUNTS)
        l2 = np.nan_to_num(batch["l2"].to_numpy())
        l2[(l2 == 0) & (nonfinite > 0)] = -1  # no gradient, not a zero one
        is_routine = np.isin(steps, self.timeline.routine)
        # No loss scale touches the forward pass, so a NaN there is never routine.
        is_bad = forward_nonfinite > 0
        self.forward_nonfinite.update(np.unique(steps[is_bad]).tolist())

        signal_index = SignalIndex()
        codes = signal_index.encode(batch)
        by_signal = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        for (site, signal), all_rows in zip(signal_index.numbers, by_signal, strict=True):
            sums = self.elements.setdefault((site, signal), np.zeros(2))
            sums += (clipped[all_rows].sum(), count[all_rows].sum())
            rows = all_rows[~is_routine[all_rows]]
            self.last[site] = int(steps[rows].max(initial=self.last.get(site, -1)))
            if len(rows) and reaches_weights(signal):
                is_bad[rows] |= nonfinite[rows] > 0
                kind = site, group_of(signal) == Group.STATE
                self._raise_peaks(kind, l2[rows], steps[rows], ranks[rows])

        if is_bad.any():
            first = int(steps[is_bad].min())
            if self.first_nonfinite is None or first < self.first_nonfinite:
                self.first_nonfinite = first

    def _raise_peaks(self, kind: tuple[str, bool], l2: Floats, steps: Ints, ranks: Ints) -> None:
        """Keeps the greatest `l2` in each span, and the step and the rank that had it."""
        stored = self.timeline.stored
        spans, rank_spans = min(_SPANS, len(stored)), min(_RANK_SPANS, len(stored))
        if kind not in self._peaks:
            self._peaks[kind] = Peaks(
                np.zeros(spans), np.zeros((spans, 2), np.int64), np.zeros((0, rank_spans))
            )
        peaks = self._peaks[kind]
        index = np.minimum(np.searchsorted(stored, steps), len(stored) - 1)

        span = index * spans // len(stored)
        np.maximum.at(peaks.l2, span, l2)
        top = np.flatnonzero(l2 == peaks.l2[span])
        peaks.place[span[top]] = np.stack([steps[top], ranks[top]], axis=1)

        if (more := int(ranks.max()) + 1 - len(peaks.by_rank)) > 0:
            peaks.by_rank = np.pad(peaks.by_rank, ((0, more), (0, 0)), constant_values=-1)
        cell = ranks * rank_spans + index * rank_spans // len(stored)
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


@dataclass(frozen=True)
class OddRank:
    """A rank whose peak gradient norm at a site is typically `factor` times the median rank's."""

    model: str
    site: str
    rank: int
    factor: float


def find_odd_ranks(stats: StatsSummary) -> list[OddRank]:
    """Ranks that differ from the others for most of the run, each at the site where it is worst."""
    found: dict[int, OddRank] = {}
    for site in stats.last:
        if (peaks := stats.peaks(site)) is None or len(peaks.by_rank) < 2:
            continue
        for rank, factor in _against_the_others(peaks.by_rank).items():
            odd = OddRank(stats.timeline.model, site, rank, factor)
            if _gap(odd) >= np.log(_ODD_RANK):
                found[rank] = max(found.get(rank, odd), odd, key=_gap)
    return sorted(found.values(), key=_gap, reverse=True)


def _gap(odd: OddRank) -> float:
    """How far a rank is from the others, in either direction, on a log scale."""
    return float(abs(np.log(odd.factor))) if odd.factor else np.inf


def _against_the_others(by_rank: Floats) -> dict[int, float]:
    """Each rank's typical peak, as a multiple of the median rank's. See `Peaks.by_rank`."""
    present, flowing = by_rank >= 0, by_rank > 0
    shared = (present.sum(axis=0) >= 2) & flowing.any(axis=0)
    if not shared.any():
        return {}
    peaks = np.where(present, by_rank, np.nan)[:, shared]
    # The lower median is one rank's own value, so that of two ranks the greater is the odd one.
    usual = _lower_median(np.where(peaks > 0, peaks, np.nan))
    with np.errstate(over="ignore"):  # JSON has no infinity, so the largest float stands for it
        factors = _lower_median(np.minimum(peaks / usual, sys.float_info.max).T)
    return {rank: float(factor) for rank, factor in enumerate(factors) if factor >= 0}


def _lower_median(columns: Floats) -> Floats:
    """The lower median of each column, ignoring NaNs. np.nanquantile would loop in Python."""
    middle = np.maximum(np.count_nonzero(~np.isnan(columns), axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(columns, axis=0), middle[None], axis=0).ravel()
