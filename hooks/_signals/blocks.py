"""What collectors produce, and the sink that takes it."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._graph.memory import CHUNK_BYTES, StateSummary
from .._graph.sequences import Sequence
from .._sites.site import Site, Timesteps
from .masks import stacked

_MOST_JOINED = 4 * CHUNK_BYTES  # of rows that are copied into one block
_kind_of = operator.attrgetter("shape", "dtype", "device")


@dataclass(slots=True)
class SignalBlock:
    """Consecutive timesteps of one signal. The loss scale is still in it."""

    site: Site
    signal: str
    sequence: Sequence
    first: int
    values: Tensor
    """`[steps, samples, ...]`, zero where absent. A parameter share has no axis of samples."""
    batch: int
    mask: Tensor | None = None
    """`[steps, samples]`. None if all are present."""
    changed: Tensor | None = None
    """Which elements rules changed."""
    state: Tensor | None = None
    """The forward values, of which only the non-finite ones matter."""
    entering: Tensor | None = None
    """`[steps]`: how many samples get a gradient from outside the recurrence."""
    dtype: torch.dtype | None = None
    """The gradient's own type, if `values` has a wider one."""

    @property
    def length(self) -> int:
        """The number of timesteps in the whole sequence."""
        return self.sequence.length(self.site.time_dim)


class Sink(Protocol):
    """Where the blocks of one backward pass go."""

    statistics: bool
    """It has a use for a block's `changed` and `state`."""
    entering: bool
    """It has a use for `entering`, which takes hooks of its own in a loop."""

    def add(self, block: SignalBlock) -> None:
        """Takes a block."""

    def note_approximate(self, approximate: Tensor | bool) -> None:
        """Takes whether a call's dropout masks were not those of training."""

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Names what cannot be captured."""


class Row(NamedTuple):
    """One call's gradient, as the module has it. With a `time_dim`, time is its first axis."""

    t: int
    grad: Tensor
    changed: Tensor | None = None
    state: Tensor | StateSummary | None = None
    batch: int = 0
    """Only of a share, which has no axis of samples."""

    def continues(self, last: "Row") -> bool:
        """Whether it can follow `last` in one block."""
        return (
            self.t == last.t + 1
            and self.grad.shape == last.grad.shape
            and self.grad.dtype == last.grad.dtype
            and self.grad.device == last.grad.device
            and type(self.state) is type(last.state)
            and self.batch == last.batch
        )


def _runs(rows: list[Row]) -> list[list[Row]]:
    """The rows in order of time, in groups that can each be one block."""
    runs: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: row.t):
        has_room = runs and len(runs[-1]) * row.grad.nbytes < _MOST_JOINED
        if has_room and row.continues(runs[-1][-1]):
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs


class SampleRows:
    """Gathers one per-sample signal of a loop's calls into blocks."""

    def __init__(
        self,
        sink: Sink,
        site: Site,
        signal: str,
        sequence: Sequence,
        entering: Callable[[], Tensor | None] = lambda: None,
    ) -> None:
        self._sink, self._site, self._signal, self._sequence = sink, site, signal, sequence
        self._entering = entering
        self.rows: list[Row] = []

    def add(self, timesteps: Timesteps, grad: Tensor, changed: Tensor | None, state: Any) -> None:
        """Takes the gradient of a custom call, wherever its time axis is."""
        time_dim = self._site.time_dim
        if time_dim is not None:
            try:
                grad = timed(grad, time_dim, timesteps.steps)
            except NoSuchAxis as problem:
                self._sink.miss(self._site, self._signal, str(problem))
                return
            if changed is not None:
                changed = changed.movedim(time_dim, 0)
            if state is not None:
                state = state.movedim(time_dim, 0)
        self.rows.append(Row(timesteps.first, grad, changed, state))

    def flush(self, is_finite: bool = False) -> None:
        """Hands the blocks on. `is_finite`: the forward values are, and so were not given."""
        rows, self.rows = self.rows, []
        if rows:
            self.send(rows, self._entering(), 0, is_finite)

    def send(
        self, rows: list[Row], entering: Tensor | None, start: int, is_finite: bool = False
    ) -> None:
        """Hands some rows on as blocks. `entering` has the counts from the timestep `start` on."""
        for run in _runs(rows):
            try:
                block = self._block(run, is_finite)
                if entering is not None:
                    block.entering = entering[block.first - start :][: len(block.values)]
                self._sink.add(block)
            except NoSuchAxis as problem:
                self._sink.miss(self._site, self._signal, str(problem))

    def flush_alike(self, first: int, grads: list[Any], is_finite: bool) -> bool:
        """`flush` for the timesteps from `first` on. False if a gradient is missing or unlike."""
        if NoneType in set(map(type, grads)) or len(set(map(_kind_of, grads))) > 1:
            return False
        if len(grads) * grads[0].nbytes > _MOST_JOINED:
            return False
        site, values = self._site, self._join(grads)
        block = SignalBlock(site, self._signal, self._sequence, first, values, values.shape[1])
        if is_finite:
            block.state = values[:, :0]
        if (entering := self._entering()) is not None:
            block.entering = entering[first : first + len(values)]
        self._sink.add(block)
        return True

    def _block(self, run: list[Row], is_finite: bool) -> SignalBlock:
        first, values = run[0].t, self._join(row.grad for row in run)
        block = SignalBlock(
            self._site, self._signal, self._sequence, first, values, values.shape[1]
        )
        if any(row.changed is not None for row in run):
            none = torch.zeros_like(run[0].grad, dtype=torch.bool)
            block.changed = self._join(none if row.changed is None else row.changed for row in run)
        if is_finite:
            block.state = values[:, :0]
        elif isinstance(run[0].state, StateSummary):
            block.state = _like_summaries([row.state for row in run], values)
        elif run[0].state is not None:
            block.state = self._join(row.state for row in run if isinstance(row.state, Tensor))
        return block

    def _join(self, tensors: Iterable[Tensor]) -> Tensor:
        site = self._site
        join = stacked if site.time_dim is None else torch.cat
        return batched(join(list(tensors)), site.time_dim, site.batch_dim)


def _like_summaries(summaries: list[Any], values: Tensor) -> Tensor:
    """States with as many NaNs in each sample as the summaries counted, and zeros elsewhere."""
    if all(each.nonfinite is None for each in summaries):
        return values[:, :0]
    none = values.new_zeros(values.shape[1], dtype=torch.int64)
    counts = torch.stack([none if each.nonfinite is None else each.nonfinite for each in summaries])
    features = torch.arange(math.prod(values.shape[2:]), device=values.device)
    return torch.where(features < counts[..., None], math.nan, 0.0)


class ShareRows:
    """Gathers the shares of one parameter into blocks, and hands them on before they pile up."""

    def __init__(self, sink: Sink, site: Site, signal: str, sequence: Sequence) -> None:
        self._sink, self._site, self._signal, self._sequence = sink, site, signal, sequence
        self._rows: list[Row] = []
        self._elements = 0

    def add(self, t: int, share: Tensor, batch: int) -> None:
        """Takes one timestep's share."""
        self._rows.append(Row(t, share, batch=batch))
        self._elements += share.numel()
        if self._elements >= share_elements(share):
            self.flush()

    def flush(self) -> None:
        """Hands on what has been gathered."""
        runs, self._rows, self._elements = _runs(self._rows), [], 0
        for run in runs:
            if len(run) == 1:  # a large share is handed on alone, and needs no copy
                values = run[0].grad.unsqueeze(0)
            else:
                values = torch.stack([row.grad for row in run])
            where = self._site, self._signal, self._sequence, run[0].t
            self._sink.add(SignalBlock(*where, values, run[0].batch))


def share_elements(like: Tensor) -> int:
    """How many elements of shares to reduce at a time: a cache's worth, or for few launches."""
    return 1 << 19 if like.is_cpu else 1 << 23


def dense(grad: Tensor) -> Tensor:
    """A gradient in the ordinary layout."""
    return grad.to_dense() if grad.is_sparse else grad
