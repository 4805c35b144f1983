"""Runs code once copies from a device have reached the host, without ever waiting for the device.

Only the training thread asks whether a copy is done. Asking from another thread could break the
user's CUDA graph capture.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.devices import DEVICES, capturing


class CopyQueue:
    """Calls each callback when its device events have completed, in the order they were added."""

    def __init__(self) -> None:
        self.pending: deque[tuple[list[torch.Event], Callable[[], None]]] = deque()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._in_callback = False

    def add(self, events: list[torch.Event], callback: Callable[[], None]) -> None:
        """Queues a callback for a later `poll` or `finish`."""
        self.pending.append((events, callback))

    def read(self, values: Sequence[Any], then: Callable[[list[Any]], None]) -> None:
        """Has `then` called with `values`, each tensor copied to the host. On the CPU, at once."""
        on_host, places = list(values), set()
        for k, value in enumerate(values):
            if isinstance(value, Tensor) and not value.is_cpu:
                on_host[k] = _start_copy(value)
                places.add(value.device)
        devices = (DEVICES[place.type](place) for place in places if place.type in DEVICES)
        self.add([each.current_stream().record_event() for each in devices], partial(then, on_host))
        # Inside a callback, polling would run the ones that follow it before it has ended.
        if not self._in_callback or len(self.pending) == 1:
            self.poll()

    def poll(self) -> bool:
        """Calls the callbacks that are due. True if others are still waiting."""
        if not self.pending or self._pid != os.getpid():  # a forked child may not touch CUDA
            return False
        with self._lock:
            while self.pending and self._is_done(self.pending[0][0]):
                self._call_next()
        return bool(self.pending)

    def finish(self) -> None:
        """Waits for the devices, and calls every callback. For the end of a run."""
        with self._lock:
            while self.pending and self._pid == os.getpid():
                for event in self.pending[0][0]:
                    event.synchronize()
                self._call_next()

    def _call_next(self) -> None:
        was_in_callback, self._in_callback = self._in_callback, True
        try:
            self.pending.popleft()[1]()
        finally:
            self._in_callback = was_in_callback

    def _is_done(self, events: list[torch.Event]) -> bool:
        return not events or (not capturing() and all(event.query() for event in events))


def _start_copy(tensor: Tensor) -> Tensor:
    """The copy is on the current stream, so the tensor need not be held until it is done."""
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu")
    if tensor.device.type not in DEVICES:
        return tensor.cpu()
    device = DEVICES[tensor.device.type](tensor.device)
    host = device.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    device.copy(host, tensor.contiguous())
    return host


def host_float(number: Tensor) -> float:
    """The value of a one-element tensor on the host. Unlike `item`, no dispatch mode sees it."""
    value: Any = (number.reshape(()) if number.dim() else number).tolist()
    return float(value)
