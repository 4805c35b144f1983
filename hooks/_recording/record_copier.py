"""Copies a record's tensors from their devices into the ring, and then commits the record."""

import ctypes
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sidecar.client import Link, Slot
from sidecar.protocol.record import Record
from sidecar.terms.events import EventKind
from sidecar.terms.guards import is_from_script

from .._base.devices import DEVICES, Cuda, bytes_of
from .._base.failures import warn
from .copy_queue import CopyQueue


@dataclass(slots=True)
class _PendingRecord:
    """A record whose copies have been queued, and may not be done."""

    slot: Slot
    events: list[torch.Event] = field(default_factory=list)
    """One for each device, which completes when its copies are done."""
    sources: list[Tensor] = field(default_factory=list)
    """The tensors that are being copied."""
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Parts of the slot, each with the pinned buffer that receives its bytes first."""
    failure: str | None = None

    def commit(self) -> None:
        """Hands the record to the link, or gives up its slot if a copy failed."""
        if self.failure is not None:
            self.slot.abandon(self.failure)
            return
        for host, staging in self.staged:
            host.copy_(staging)
        self.slot.commit()


class RecordCopier:
    """Writes records to one link. It copies on a side stream, while training goes on."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.copy_queue = CopyQueue()
        """Polling it commits the records that have arrived."""
        self._side_streams: dict[torch.device, tuple[Cuda, torch.Stream]] = {}
        self._pinned: tuple[Cuda, int] | None = None
        self._tried_pinning = False
        link.before_wait = self.copy_queue.finish
        link.before_unmap = self._unpin_ring

    def send(self, record: Record, parts: list[tuple[int, Tensor]]) -> None:
        """Starts to copy a record. If a copy fails, its step is dropped with a warning.

        `parts` are contiguous tensors, each with its offset in the payload.
        """
        if not self.copy_queue.poll():
            self._link.abandon_interrupted()
        slot = self._link.reserve(record)
        if slot is None:  # the link has noted why the step is dropped
            return
        pending = _PendingRecord(slot)
        try:
            self._copy(pending, parts)
        except BaseException as error:
            pending.failure = f"the copy failed with {type(error).__name__}"
            if not isinstance(error, Exception) or is_from_script(error):
                raise
            warn(f"a step is dropped: {pending.failure}: {error}")
        finally:
            self.copy_queue.add(pending.events, pending.commit)

    def _copy(self, pending: _PendingRecord, parts: list[tuple[int, Tensor]]) -> None:
        """Queues the copies from each device that has streams, and makes the others at once."""
        payload = torch.frombuffer(pending.slot.payload, dtype=torch.uint8)
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for offset, tensor in parts:
            source = bytes_of(tensor)
            host = payload[offset : offset + len(source)]
            if source.device.type in DEVICES:
                by_device.setdefault(source.device, []).append((host, source))
            else:
                host.copy_(source)
        for place, copies in by_device.items():
            self._queue_copies(pending, place, copies)

    def _queue_copies(
        self, pending: _PendingRecord, place: torch.device, copies: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Queues one device's copies, given as (host, source), and then an event."""
        if place not in self._side_streams:
            device = DEVICES[place.type](place)
            self._side_streams[place] = device, device.new_stream()
        device, side = self._side_streams[place]
        slot_is_pinned = pending.slot.in_ring and self._pin_ring(device)
        self._wait_for_producer(device, side)
        try:
            with device.using(side):
                for host, source in copies:
                    target = host
                    if not slot_is_pinned:  # a copy into pageable memory could block
                        target = device.staging(len(source))
                        pending.staged.append((host, target))
                    self._hold_source(pending, source)
                    device.copy(target, source)
        finally:  # after a failure too, the slot is in use until the earlier copies are done
            pending.events.append(side.record_event())

    def _wait_for_producer(self, device: Cuda, side: torch.Stream) -> None:
        """Keeps the side stream from copying tensors that have not been computed yet."""
        side.wait_stream(device.current_stream())

    def _hold_source(self, pending: _PendingRecord, source: Tensor) -> None:
        """Keeps a tensor alive until it is copied, or its memory would be given to another."""
        pending.sources.append(source)

    def _pin_ring(self, device: Cuda) -> bool:
        """Tries once to pin the ring, so that devices can copy into it. True if it is pinned."""
        ring = self._link.ring
        if not self._tried_pinning and ring is not None:
            self._tried_pinning = True
            address = ctypes.addressof(ctypes.c_char.from_buffer(ring))
            if device.pin(address, len(ring)):
                self._pinned = (device, address)
            else:
                warn("the ring could not be pinned, so each record is copied once more on the host")
                self._link.event(EventKind.PINNING_FAILED, {"bytes": len(ring)})
        return self._pinned is not None

    def _unpin_ring(self) -> None:
        if self._pinned is not None:
            device, address = self._pinned
            self._pinned = None
            device.unpin(address)
