"""The small interface between the courier and a device. The tests simulate one behind it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .private import is_cuda_initialized


class Event(Protocol):
    """A mark in a stream, as `torch.cuda.Event` is."""

    def query(self) -> bool:
        """True if the work queued before the mark is done. It does not wait."""

    def synchronize(self) -> None:
        """Waits until that work is done."""


class Stream(Protocol):
    """A queue of work that a device does in order, as `torch.cuda.Stream` is."""

    def wait_stream(self, stream: Any) -> None:
        """Holds back later work here until the other stream has done what it has queued now."""

    def record_event(self) -> Event:
        """Marks the end of the work queued so far."""


class Device(Protocol):
    """A device whose work runs after the host has asked for it. `DEVICES` lists the kinds."""

    def current_stream(self) -> Stream:
        """The stream on which this thread's operations are queued."""

    def new_stream(self) -> Stream:
        """A stream that runs beside the current one."""

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        """Makes `stream` the current stream inside a `with` block."""

    def copy(self, host: Tensor, source: Tensor) -> None:
        """Queues a copy on the stream in use."""

    def pin(self, address: int, size: int) -> bool:
        """Registers host memory, so that copies into it do not block. False if that failed."""

    def unpin(self, address: int) -> None:
        """Undoes `pin`."""

    def staging(self, size: int) -> Tensor:
        """Allocates `size` bytes of pinned host memory, for when `pin` cannot be used."""


class Cuda:
    """The `Device` for one CUDA GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self._device)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        # The device comes first: `torch.cuda.stream` also looks at the current device's stream.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield

    def copy(self, host: Tensor, source: Tensor) -> None:
        host.copy_(source, non_blocking=True)

    def pin(self, address: int, size: int) -> bool:
        portable = 1  # pinned for every device of the process
        return self._call_runtime(lambda runtime: runtime.cudaHostRegister(address, size, portable))

    def unpin(self, address: int) -> None:
        self._call_runtime(lambda runtime: runtime.cudaHostUnregister(address))

    def staging(self, size: int) -> Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _call_runtime(self, request: Callable[[Any], Any]) -> bool:
        """Calls the CUDA runtime on a spare thread, and returns whether the call succeeded.

        A failure stays pending on the thread that caused it, where it would crash a later kernel.
        """
        codes: list[int] = []

        def run() -> None:
            torch.cuda.set_device(self._device)  # or the new thread would open a context on GPU 0
            codes.append(int(request(torch.cuda.cudart())))

        spare = threading.Thread(target=run, name="sidecar-pin")
        spare.start()
        spare.join()
        return codes == [0]


DEVICES: dict[str, Callable[[torch.device], Device]] = {"cuda": Cuda}
"""The `Device` of each device type. Tensors of any other type of device are copied at once."""


uses_cuda: Callable[[], bool] = partial(is_cuda_initialized, torch.cuda)
"""Runs no Python, so code that runs at every step asks this before `capturing`."""


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which our copies and event queries would break."""
    return uses_cuda() and torch.cuda.is_current_stream_capturing()


def send(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Puts host numbers on a device, without waiting for it as `torch.tensor(device=)` would."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return host.to(device)
    with torch.cuda.device(device):  # a copy from pageable memory may wait too
        return host.pin_memory().to(device, non_blocking=True)


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as MPS and some XPUs do."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def with_float64(tensor: Tensor) -> Tensor:
    """The tensor where float64 can be had: on its own device, or else on the host."""
    if tensor.is_cpu or widest_float(tensor.device) is torch.float64:
        return tensor
    return tensor.cpu()


def bytes_of(tensor: Tensor) -> Tensor:
    """A tensor's bytes, flat. A lone element may have any stride, which `view` would refuse."""
    return tensor.contiguous().unsqueeze(-1).view(torch.uint8).reshape(-1)
