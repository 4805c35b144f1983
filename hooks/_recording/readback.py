"""Bringing tensors to the host without waiting for their device."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.devices import DEVICES, Event, capturing


class _Request(NamedTuple):
    values: list[Any]
    events: list[Event]
    then: Callable[[list[Any]], None]


class Readback:
    """Calls functions with host copies, in the order of asking. On the CPU it does so at once."""

    def __init__(self) -> None:
        self.pending: deque[_Request] = deque()

    def ask(self, values: Sequence[Any], then: Callable[[list[Any]], None]) -> None:
        """Has `then` called with `values`, each tensor among them replaced by one on the host."""
        on_host, places = list(values), set()
        for k, value in enumerate(values):
            if isinstance(value, Tensor) and not value.is_cpu:
                on_host[k] = _start_copy(value)
                places.add(value.device)
        events = [
            DEVICES[place.type](place).current_stream().record_event()
            for place in places
            if place.type in DEVICES
        ]
        self.pending.append(_Request(on_host, events, then))
        self.poll()

    def poll(self) -> bool:
        """Answers the requests whose copies are done. True if others are still on their way."""
        requests = self.pending
        while requests and _has_arrived(requests[0]):
            request = requests.popleft()
            request.then(request.values)
        return bool(requests)

    def finish(self) -> None:
        """Waits for the devices, and answers every request. Only for the end of a run."""
        while self.pending:
            for event in self.pending[0].events:
                event.synchronize()
            request = self.pending.popleft()
            request.then(request.values)


def _has_arrived(request: _Request) -> bool:
    if not request.events:
        return True
    return not capturing() and all(event.query() for event in request.events)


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
