"""The small interface between the courier and a device. The tests simulate one behind it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def wait_stream(self, stream: Any) -> None: ...
    def record_event(self) -> Event: ...


class Device(Protocol):
    """A device whose work runs after the host has asked for it."""

    def current_stream(self) -> Stream: ...
    def new_stream(self) -> Stream: ...
    def using(self, stream: Any) -> AbstractContextManager[Any]: ...

    def copy(self, host: Tensor, source: Tensor) -> None:
        """Queues a copy on the stream in use."""

    def pin(self, address: int, size: int) -> bool:
        """Registers host memory, so that copies into it do not block. False if that failed."""

    def unpin(self, address: int) -> None: ...

    def staging(self, size: int) -> Tensor:
        """Pinned bytes of the device's own making."""


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self._device)

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        return _Using(self._device, stream)

    def copy(self, host: Tensor, source: Tensor) -> None:
        host.copy_(source, non_blocking=True)

    def pin(self, address: int, size: int) -> bool:
        portable = 1  # pinned for every device of the process
        return self._ask(lambda runtime: runtime.cudaHostRegister(address, size, portable))

    def unpin(self, address: int) -> None:
        self._ask(lambda runtime: runtime.cudaHostUnregister(address))

    def staging(self, size: int) -> Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _ask(self, request: Callable[[Any], Any]) -> bool:
        """A failure stays pending on its thread and would crash a later kernel: use a spare one."""
        codes: list[int] = []

        def run() -> None:
            torch.cuda.set_device(self._device)  # or the new thread would open a context on GPU 0
            codes.append(int(request(torch.cuda.cudart())))

        spare = threading.Thread(target=run, name="sidecar-pin")
        spare.start()
        spare.join()
        return codes == [0]


class _Using:
    """Enters the device first: `torch.cuda.stream` also looks at the current device's stream."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream = torch.cuda.device(device), torch.cuda.stream(stream)

    def __enter__(self) -> None:
        self._device.__enter__()
        self._stream.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._stream.__exit__(*error)
        self._device.__exit__(*error)


DEVICES: dict[str, Callable[[torch.device], Device]] = {"cuda": Cuda}
"""By device type. Tensors anywhere else are copied at once."""


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which our copies and event queries would break."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def send(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host numbers on a device, without waiting for it as `torch.tensor(device=)` would."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return host.to(device)
    with torch.cuda.device(device):  # a copy from pageable memory may wait too
        return host.pin_memory().to(device, non_blocking=True)
