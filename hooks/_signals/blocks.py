"""Blocks of consecutive timesteps, how they are put together, and the sink that takes them."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._graph.memory import CHUNK_BYTES, StateSummary
from .._graph.sequences import Sequence
from .._replay.arithmetic import matmul
from .._sites.site import Site, Timesteps
from .masks import stacked

_MOST_JOINED = 4 * CHUNK_BYTES  # the bytes that are copied into one block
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
    """Whether it reads a block's `changed` and `state`."""
    entering: bool
    """Whether it reads a block's `entering`. In a loop, counting that needs extra hooks."""

    def add(self, block: SignalBlock) -> None:
        """Takes a block."""

    def note_approximate(self, approximate: Tensor | bool) -> None:
        """Notes whether a call was replayed with other dropout masks than training used."""

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Notes a signal that cannot be captured, so that the user is told why."""


class Row(NamedTuple):
    """One call's gradient, as the module has it. With a `time_dim`, time is its first axis."""

    t: int
    grad: Tensor
    changed: Tensor | None = None
    state: Tensor | StateSummary | None = None
    batch: int = 0
    """The batch size, for a parameter's share, which has no axis of samples."""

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
    """Sorts the rows by time, and splits them into runs that can each be one block."""
    runs: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: row.t):
        has_room = runs and len(runs[-1]) * row.grad.nbytes < _MOST_JOINED
        if has_room and row.continues(runs[-1][-1]):
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs


@dataclass(eq=False, repr=False)
class _Rows:
    """Gathers the rows of one signal in one sequence, and gives them to the sink as blocks."""

    sink: Sink
    site: Site
    signal: str
    sequence: Sequence
    rows: list[Row] = field(default_factory=list)

    def _block(self, first: int, values: Tensor, batch: int) -> SignalBlock:
        return SignalBlock(self.site, self.signal, self.sequence, first, values, batch)


class SampleRows(_Rows):
    """The rows of a signal that has an axis of samples, such as a state's gradient."""

    def add(self, timesteps: Timesteps, grad: Tensor, changed: Tensor | None, state: Any) -> None:
        """Takes the gradient of a custom call, wherever its time axis is."""
        time_dim = self.site.time_dim
        if time_dim is not None:
            try:
                grad = timed(grad, time_dim, timesteps.steps)
            except NoSuchAxis as problem:
                self.sink.miss(self.site, self.signal, str(problem))
                return
            if changed is not None:
                changed = changed.movedim(time_dim, 0)
            if state is not None:
                state = state.movedim(time_dim, 0)
        self.rows.append(Row(timesteps.first, grad, changed, state))

    def flush(
        self, entering: Tensor | None = None, start: int = 0, is_finite: bool = False
    ) -> None:
        """Gives the rows to the sink. `entering` has the counts from the timestep `start` on.

        `is_finite` says that the forward values are known to be finite, and so were not added.
        """
        runs, self.rows = _runs(self.rows), []
        for run in runs:
            try:
                block = self._joined_block(run, is_finite)
                if entering is not None:
                    block.entering = entering[block.first - start :][: len(block.values)]
                self.sink.add(block)
            except NoSuchAxis as problem:
                self.sink.miss(self.site, self.signal, str(problem))

    def send_at_once(
        self, first: int, grads: list[Any], entering: Tensor | None, is_finite: bool
    ) -> bool:
        """Gives the sink the timesteps from `first` on as one block, without making their rows.

        Returns False, and does nothing, if a gradient is missing or they do not fit one block.
        """
        if NoneType in set(map(type, grads)) or len(set(map(_kind_of, grads))) > 1:
            return False
        if len(grads) * grads[0].nbytes > _MOST_JOINED:
            return False
        values = self._join(grads)
        block = self._block(first, values, values.shape[1])
        if is_finite:
            block.state = values[:, :0]
        if entering is not None:
            block.entering = entering[first : first + len(values)]
        self.sink.add(block)
        return True

    def _joined_block(self, run: list[Row], is_finite: bool) -> SignalBlock:
        values = self._join(row.grad for row in run)
        block = self._block(run[0].t, values, values.shape[1])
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
        site = self.site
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


class ShareRows(_Rows):
    """The rows of one parameter's share of the gradient. It flushes them before they pile up."""

    _elements = 0

    def add(self, t: int, share: Tensor, batch: int) -> None:
        """Takes one timestep's share."""
        self.rows.append(Row(t, share, batch=batch))
        self._elements += share.numel()
        if self._elements >= _share_elements(share):
            self.flush()

    def flush(self) -> None:
        """Gives the rows to the sink."""
        runs, self.rows, self._elements = _runs(self.rows), [], 0
        for run in runs:
            if len(run) == 1:  # a large share is handed on alone, and needs no copy
                values = run[0].grad.unsqueeze(0)
            else:
                values = torch.stack([row.grad for row in run])
            self.sink.add(self._block(run[0].t, values, run[0].batch))

    def send_products(
        self,
        first: int,
        left: Tensor,
        right: Tensor | None,
        batch: int,
        mask: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Gives the sink `left[t].T @ right[t]` for each timestep, computed a few at a time.

        Both are `[steps, rows, features]`. A bias has no `right`: its share is `left[t].sum(0)`.
        """
        size = left.shape[-1] * (1 if right is None else right.shape[-1])
        stride = max(1, _share_elements(left) // max(1, size))
        for start in range(0, len(left), stride):
            part = slice(start, start + stride)
            values = left[part].sum(1) if right is None else matmul(left[part].mT, right[part])
            block = self._block(first + start, values, batch)
            block.mask, block.dtype = None if mask is None else mask[part], dtype
            self.sink.add(block)


_Kind = TypeVar("_Kind", bound=_Rows)


class RowsBySignal(dict[tuple[Sequence, str], _Kind]):
    """One site's `SampleRows` or `ShareRows` by sequence and signal, each made on first use."""

    def __init__(self, kind: type[_Kind], sink: Sink, site: Site) -> None:
        self._kind, self._sink, self._site = kind, sink, site

    def __missing__(self, key: tuple[Sequence, str]) -> _Kind:
        sequence, signal = key
        return self.setdefault(key, self._kind(self._sink, self._site, signal, sequence))


def _share_elements(like: Tensor) -> int:
    """How many elements of shares to reduce at a time: a cache's worth, or for few launches."""
    return 1 << 19 if like.is_cpu else 1 << 23


def dense(grad: Tensor) -> Tensor:
    """A gradient in the ordinary layout."""
    return grad.to_dense() if grad.is_sparse else grad
