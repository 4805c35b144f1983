"""Carries a record's tensors from their devices into the ring, and commits it when they are there.

The training thread only queues work and asks whether it is done. Nothing asks from another thread:
that could break the user's CUDA graph capture.
"""

import ctypes
import threading
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sidecar.client import Link, Slot
from sidecar.protocol.record import Record

from .._base.devices import DEVICES, Device, Event, Stream, bytes_of, capturing
from .._base.failures import warn


@dataclass(slots=True)
class _Flight:
    """A record whose copies have been queued, and may not be done."""

    slot: Slot
    events: list[Event] = field(default_factory=list)
    """One for each device, which completes when its copies are done."""
    sources: list[Tensor] = field(default_factory=list)
    """The tensors that are being copied."""
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Parts of the slot, each with the pinned buffer that receives its bytes first."""
    failure: str | None = None


class Courier:
    """Copies records into a link's slots without waiting for a device, and commits them in order.

    Copies run on a side stream. Three safeguards keep them right: `_wait_for_producer`,
    `_hold_source` and `_has_arrived`.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._flights: deque[_Flight] = deque()
        self._side_streams: dict[torch.device, tuple[Device, Stream]] = {}
        self._pinned: tuple[Device, int] | None = None
        self._tried_pinning = False
        self._lock = threading.RLock()
        link.before_wait = self.finish
        link.before_unmap = self._unpin_ring

    def send(self, record: Record, parts: list[tuple[int, Tensor]]) -> None:
        """Starts to copy a record, which a later `poll` or `finish` commits.

        `parts` are contiguous tensors, each with its offset in the payload. If a copy fails, the
        step is dropped with a warning.
        """
        self.poll()
        slot = self._link.reserve(record)
        if slot is None:  # the link has noted why the step is dropped
            return
        flight = _Flight(slot)
        with self._lock:
            self._flights.append(flight)
            try:
                self._copy(flight, parts)
            except BaseException as error:
                flight.failure = f"the copy failed with {type(error).__name__}"
                if not isinstance(error, Exception):
                    raise
                warn(f"a step is dropped: {flight.failure}: {error}")

    def poll(self) -> bool:
        """Commits the records that have arrived, in order. True if others are on their way."""
        if self._flights and not capturing():
            with self._lock:
                while self._flights and self._has_arrived(self._flights[0]):
                    self._commit(self._flights.popleft())
        return bool(self._flights)

    def finish(self) -> None:
        """Waits for the devices and commits every record: at the end, or if asked to block."""
        with self._lock:
            while self._flights:
                for event in self._flights[0].events:
                    event.synchronize()
                self._commit(self._flights.popleft())

    def _copy(self, flight: _Flight, parts: list[tuple[int, Tensor]]) -> None:
        """Queues the copies from each device that has streams, and makes the others at once."""
        payload = torch.frombuffer(flight.slot.payload, dtype=torch.uint8)
        by_device: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for offset, tensor in parts:
            source = bytes_of(tensor)
            host = payload[offset : offset + len(source)]
            if source.device.type in DEVICES:
                by_device.setdefault(source.device, []).append((host, source))
            else:
                host.copy_(source)
        for place, copies in by_device.items():
            self._queue_copies(flight, place, copies)

    def _queue_copies(
        self, flight: _Flight, place: torch.device, copies: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Queues one device's copies, given as (host, source), and then an event."""
        device, side = self._side_stream(place)
        slot_is_pinned = flight.slot.in_ring and self._pin_ring(device)
        self._wait_for_producer(device, side)
        try:
            with device.using(side):
                for host, source in copies:
                    target = host
                    if not slot_is_pinned:  # a copy into pageable memory could block
                        target = device.staging(len(source))
                        flight.staged.append((host, target))
                    self._hold_source(flight, source)
                    device.copy(target, source)
        finally:  # after a failure too, the slot is in use until the earlier copies are done
            flight.events.append(side.record_event())

    def _wait_for_producer(self, device: Device, side: Stream) -> None:
        """Keeps the side stream from copying tensors that have not been computed yet."""
        side.wait_stream(device.current_stream())

    def _hold_source(self, flight: _Flight, source: Tensor) -> None:
        """Keeps a tensor alive until it is copied, or its memory would be given to another."""
        flight.sources.append(source)

    def _has_arrived(self, flight: _Flight) -> bool:
        """True if every copy of the record is done. It does not wait."""
        return all(event.query() for event in flight.events)

    def _commit(self, flight: _Flight) -> None:
        """Hands a record that has arrived to the link, or gives up its slot if a copy failed."""
        if flight.failure is not None:
            flight.slot.abandon(flight.failure)
            return
        for host, staging in flight.staged:
            host.copy_(staging)
        flight.slot.commit()

    def _side_stream(self, place: torch.device) -> tuple[Device, Stream]:
        """A device and our stream on it, which are made at first use."""
        if place not in self._side_streams:
            device = DEVICES[place.type](place)
            self._side_streams[place] = (device, device.new_stream())
        return self._side_streams[place]

    def _pin_ring(self, device: Device) -> bool:
        """Tries once to pin the ring, so that devices can copy into it. True if it is pinned."""
        ring = self._link.ring
        if not self._tried_pinning and ring is not None:
            self._tried_pinning = True
            address = ctypes.addressof(ctypes.c_char.from_buffer(ring))
            if device.pin(address, len(ring)):
                self._pinned = (device, address)
            else:
                warn("the ring could not be pinned, so each record is copied once more on the host")
                self._link.event("pinning_failed", {"bytes": len(ring)})
        return self._pinned is not None

    def _unpin_ring(self) -> None:
        if self._pinned is not None:
            device, address = self._pinned
            self._pinned = None
            device.unpin(address)
