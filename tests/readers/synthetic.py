"""Runs with chosen gradients, written through the real store but with no training."""

import struct
from dataclasses import dataclass

import numpy as np

from sidecar.protocol.record import COLUMNS, Block, Record, Values
from sidecar.readers import open_run
from sidecar.store.entries import Dropped, Event, Item, MetricsRow, Sealed, Stored
from sidecar.store.writer import Writer

EPOCH = 1_800_000_000


@dataclass
class Signal:
    site: str
    name: str
    grad: np.ndarray
    """[T, B, H], or [T, ...] for a parameter share."""
    mask: np.ndarray | None = None
    sequence: int = 0
    enters: tuple[int, ...] | None = (-1,)
    """The timesteps at which the loss enters; None for unknown."""
    forward: tuple[slice, int] | None = None
    """The timesteps and the sample at which the forward state is NaN."""
    clipped: int = 0
    """Elements at each timestep."""


def decaying(decay, length=60, batch=2, scale=1.0):
    """A gradient whose norm changes by `decay` at each timestep back from the last."""
    norms = scale * decay ** np.arange(length - 1, -1, -1.0)
    return norms[:, None, None] * np.ones((batch, 3))


def judge(path, *signals):
    """The diagnosis of one site at one step."""
    with Builder(path) as run:
        run.record(0, *signals)
    (site,) = open_run(path).diagnose().sites
    return site


class Builder:
    def __init__(self, path, world_size=1, tensors=False):
        self.path, self.world_size, self.tensors = path, world_size, tensors
        self.writer = Writer(path)
        self.items = []
        self.clock = EPOCH

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.flush()
        self.writer.checkpoint(finished=True)
        self.writer.close()

    def record(
        self, step, *signals, rank=0, model="Net", attempt=0, loss_scale=None, update=None, micro=0
    ):
        payload = bytearray(struct.pack("<d", np.nan if loss_scale is None else loss_scale))
        blocks = tuple(self._block(signal, payload) for signal in signals)
        self.clock += 1
        scaler = loss_scale is not None
        update = step if update is None else update
        record = Record(model, step, self.clock, update, micro, len(payload), blocks, scaler)
        self.items.append(Item(Stored(attempt, rank, self.world_size, record), payload))

    def metrics(
        self, step, loss, update=None, micro=0, rank=0, model="Net", attempt=0, grad_norm=1.0
    ):
        self.clock += 1
        update = step if update is None else update
        row = MetricsRow(attempt, rank, model, step, self.clock, update, micro, loss, grad_norm)
        self.items.append(Item(row))

    def drop(self, step, count=1, rank=0, reason="ring_full", model="Net"):
        entry = Dropped(0, rank, self.world_size, model, step, 1, count, None, None, None, reason)
        self.items.append(Item(entry))

    def event(self, kind, detail="{}", rank=0, attempt=0, step=None):
        self.clock += 1
        self.items.append(Item(Event(self.clock, attempt, rank, step, kind, detail)))

    def seal(self, step, model="Net"):
        self.items.append(Item(Sealed(0, model, step)))

    def flush(self):
        """Makes what was added durable, in the journal alone."""
        if self.items:
            self.writer.append(self.items)
        self.items = []

    def new_file(self):
        self.flush()
        self.writer.checkpoint()

    def crash(self):
        self.flush()
        self.writer.close()

    def _block(self, signal, payload):
        grad, share = signal.grad, signal.name.startswith("param")
        mask = np.ones(grad.shape[:2], bool) if signal.mask is None else signal.mask
        offset = len(payload)
        payload += _statistics(signal, mask, share).tobytes()
        values = None
        if self.tensors:
            start = len(payload)
            payload += grad.tobytes() + bytes(-grad.nbytes % 8)
            kind = grad.dtype.name
            values = Values(kind, kind, grad.shape, start, None if share else len(payload))
            if not share:
                payload += mask.tobytes() + bytes(-mask.size % 8)
        length = len(grad)
        return Block(signal.site, signal.name, signal.sequence, length, 0, length, offset, values)


def _statistics(signal, mask, share):
    grad = signal.grad.astype(np.float64).reshape(*mask.shape, -1)
    finite = np.isfinite(grad) & mask[..., None]
    bad = ~np.isfinite(grad) & mask[..., None]
    clean = np.where(finite, grad, 0)
    elements = np.maximum(finite.sum((1, 2)), 1)
    mean = clean.sum((1, 2)) / elements
    deviations = np.where(finite, clean - mean[:, None, None], 0)
    norms = np.hypot.reduce(clean, axis=2, initial=0)
    columns = {name: np.full(len(grad), np.nan) for name in COLUMNS}
    columns.update(
        samples=mask.sum(1),
        count=mask.sum(1) * grad.shape[2],
        l2=np.hypot.reduce(norms, axis=1),
        mean=mean,
        std=np.sqrt((deviations**2).sum((1, 2)) / elements),
        abs_max=np.abs(clean).max((1, 2)),
        zeros=(finite & (clean == 0)).sum((1, 2)),
        nonfinite=bad.sum((1, 2)),
        clipped=np.full(len(grad), signal.clipped),
    )
    if not share:
        columns["worst_sample"] = np.where(bad.any(2), np.inf, norms).argmax(1)
    if signal.name in ("h", "c", "output"):
        columns["forward_nonfinite"][:] = 0
        if signal.forward:
            timesteps, sample = signal.forward
            columns["forward_nonfinite"][timesteps] = grad.shape[2]
            columns["forward_sample"][timesteps] = sample
        if signal.enters is not None:
            columns["entering"][:] = 0
            columns["entering"][list(signal.enters)] = mask.sum(1)[list(signal.enters)]
    return np.stack([columns[name] for name in COLUMNS], axis=1).astype("<f8")
