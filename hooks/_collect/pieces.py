"""What the collectors hand to a destination."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched
from .._sites import Site
from .._trace.sequences import Sequence

_Row: TypeAlias = tuple[int, Tensor, Tensor | None, Tensor | None, int]


@dataclass(slots=True)
class Piece:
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
    state: Tensor | None = None
    """The forward values, of which only the non-finite ones matter."""
    entering: Tensor | None = None
    dtype: torch.dtype | None = None
    """The gradient's own type, if `values` has a wider one."""

    @property
    def length(self) -> int:
        return self.sequence.length(self.site.time_dim)


class Sink(Protocol):
    statistics: bool
    """It has a use for `changed`, `state` and `entering`."""

    def wants(self, site: Site, signal: str) -> bool: ...
    def asked_by_name(self, signal: str) -> bool: ...
    def add(self, piece: Piece) -> None: ...

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Names what cannot be captured."""


@dataclass(slots=True)
class Rows:
    """The tensors of a loop's calls, as the module has them. Like ones become one piece."""

    sink: Sink
    site: Site
    signal: str
    sequence: Sequence
    share: bool = False
    entering: Callable[[], Tensor | None] | None = None
    _rows: list[_Row] = field(default_factory=list)
    _elements: int = 0

    def add(
        self,
        t: int,
        grad: Tensor,
        changed: Tensor | None = None,
        state: Tensor | None = None,
        batch: int = 0,
    ) -> None:
        self._rows.append((t, grad, changed, state, batch))
        if self.share:
            self._elements += grad.numel()
            if self._elements >= share_elements(grad):
                self.flush()

    def flush(self, finite: bool = False) -> None:
        """`finite`: the forward values are known to be, and so were not given."""
        rows, self._rows, self._elements = sorted(self._rows, key=lambda row: row[0]), [], 0
        entering = self.entering() if self.entering is not None and rows else None
        start = 0
        for end in range(1, len(rows) + 1):
            if end == len(rows) or not _continues(rows[end - 1], rows[end]):
                try:
                    self._emit(rows[start:end], entering, finite)
                except NoSuchAxis as problem:
                    self.sink.miss(self.site, self.signal, str(problem))
                start = end

    def _emit(
        self,
        rows: list[_Row],
        entering: Tensor | None,
        finite: bool,
    ) -> None:
        times, grads, changes, states, batches = zip(*rows, strict=True)
        if self.share:
            values = torch.stack(grads)
            self.sink.add(
                Piece(self.site, self.signal, self.sequence, times[0], values, batches[0])
            )
            return
        values = self._join(grads)
        piece = Piece(self.site, self.signal, self.sequence, times[0], values, values.shape[1])
        if any(changed is not None for changed in changes):
            none = torch.zeros_like(grads[0], dtype=torch.bool)
            piece.changed = self._join(
                [none if changed is None else changed for changed in changes]
            )
        if finite:
            piece.state = values[:, :0]
        elif states[0] is not None:
            piece.state = self._join(states)
        if entering is not None:
            piece.entering = entering[times[0] : times[0] + len(values)]
        self.sink.add(piece)

    def _join(self, tensors: "list[Tensor] | tuple[Tensor, ...]") -> Tensor:
        """With a `time_dim`, each tensor already has its timesteps first."""
        site = self.site
        steps = torch.stack(tensors) if site.time_dim is None else torch.cat(tensors)
        return batched(steps, site.time_dim, site.batch_dim)


def _continues(
    last: _Row,
    row: _Row,
) -> bool:
    return (
        row[0] == last[0] + 1
        and row[1].shape == last[1].shape
        and row[1].dtype == last[1].dtype
        and row[1].device == last[1].device
        and (row[3] is None) == (last[3] is None)
        and row[4] == last[4]
    )


def share_elements(like: Tensor) -> int:
    """Shares are reduced and let go in batches: of a size for the cache, or for few launches."""
    return 1 << 19 if like.is_cpu else 1 << 23


def dense(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else grad
