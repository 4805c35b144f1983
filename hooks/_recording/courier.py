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

from .._base.devices import DEVICES, Device, Event, Stream, capturing
from .._base.failures import warn


@dataclass(slots=True)
class _Flight:
    slot: Slot
    events: list[Event] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)
    """Held until the copies are done, or their memory would be given to another tensor."""
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    failure: str | None = None


class Courier:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._flights: deque[_Flight] = deque()
        self._lanes: dict[torch.device, tuple[Device, Stream]] = {}
        self._pinned: tuple[Device, int] | None = None
        self._tried_pinning = False
        self._lock = threading.RLock()
        link.before_wait, link.before_unmap = self.finish, self._unpin

    def send(self, record: Record, parts: list[tuple[int, Tensor]]) -> None:
        """`parts` are contiguous tensors, each with its offset in the payload."""
        self.poll()
        slot = self._link.reserve(record)
        if slot is None:
            return
        flight = _Flight(slot)
        with self._lock:
            self._flights.append(flight)
            try:
                self._copy(flight, parts)
            except BaseException as error:
                flight.failure = f"the copy failed with {type(error).__name__}"
                if isinstance(error, Exception):
                    warn(f"a step is dropped: {flight.failure}: {error}")
                else:
                    raise

    def _copy(self, flight: _Flight, parts: list[tuple[int, Tensor]]) -> None:
        payload = torch.frombuffer(flight.slot.payload, dtype=torch.uint8)
        later: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for offset, source in parts:
            source = source.reshape(-1).view(torch.uint8)
            host = payload[offset : offset + len(source)]
            if source.device.type in DEVICES:
                later.setdefault(source.device, []).append((host, source))
            else:
                host.copy_(source)
        for place, copies in later.items():
            device, side = self._lane(place)
            direct = flight.slot.in_ring and self._pin(device)
            side.wait_stream(device.current_stream())
            try:
                with device.using(side):
                    for host, source in copies:
                        if not direct:  # a copy into pageable memory could block
                            flight.staged.append((host, device.staging(len(source))))
                        flight.sources.append(source)
                        device.copy(host if direct else flight.staged[-1][1], source)
            finally:
                flight.events.append(side.record_event())

    def _lane(self, place: torch.device) -> tuple[Device, Stream]:
        if place not in self._lanes:
            device = DEVICES[place.type](place)
            self._lanes[place] = (device, device.new_stream())
        return self._lanes[place]

    def _pin(self, device: Device) -> bool:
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

    def _unpin(self) -> None:
        if self._pinned is not None:
            (device, address), self._pinned = self._pinned, None
            device.unpin(address)

    def poll(self) -> bool:
        """Commits the records that have arrived, in order. True if others are on their way."""
        if self._flights and not capturing():
            with self._lock:
                while self._flights and all(event.query() for event in self._flights[0].events):
                    self._land(self._flights.popleft())
        return bool(self._flights)

    def finish(self) -> None:
        """Waits for the device: only at the end, or when the user chose to block."""
        with self._lock:
            while self._flights:
                for event in self._flights[0].events:
                    event.synchronize()
                self._land(self._flights.popleft())

    def _land(self, flight: _Flight) -> None:
        if flight.failure is not None:
            flight.slot.abandon(flight.failure)
            return
        for host, staging in flight.staged:
            host.copy_(staging)
        flight.slot.commit()
