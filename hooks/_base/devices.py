"""Moving tensors to and from a device, behind an interface that the tests can simulate."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from sidecar.terms.guards import own_errors

from .private import is_cuda_initialized


class Cuda:
    """One CUDA or ROCm GPU. The tests put a simulated device in its place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def current_stream(self) -> torch.Stream:
        """The stream on which this thread's operations are queued."""
        return torch.accelerator.current_stream(self._device)

    def new_stream(self) -> torch.Stream:
        """A stream that runs beside the current one."""
        return torch.Stream(self._device)

    @contextmanager
    def using(self, stream: torch.Stream) -> Iterator[None]:
        """Makes `stream` the current stream inside a `with` block."""
        # The device comes first, as entering a stream also looks at the current device's stream.
        with torch.cuda.device(self._device), stream:
            yield

    def copy(self, host: Tensor, source: Tensor) -> None:
        """Queues a copy on the current stream."""
        host.copy_(source, non_blocking=True)

    def pin(self, address: int, size: int) -> bool:
        """Registers host memory, so that copies into it do not block. False if that failed."""
        portable = 1  # pinned for every device of the process
        return self._call_runtime(lambda runtime: runtime.cudaHostRegister(address, size, portable))

    def unpin(self, address: int) -> None:
        """Undoes `pin`."""
        self._call_runtime(lambda runtime: runtime.cudaHostUnregister(address))

    def staging(self, size: int) -> Tensor:
        """Allocates `size` bytes of pinned host memory."""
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


DEVICES: dict[str, Callable[[torch.device], Cuda]] = {"cuda": Cuda}
"""The types of device that copy without waiting. A tensor on any other is copied at once."""


uses_cuda: Callable[[], bool] = partial(is_cuda_initialized, torch.cuda)
"""Whether CUDA is initialised. It runs no Python, so hot code tests it before `capturing`."""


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
    except own_errors():
        return torch.float32
    return torch.float64


def with_float64(tensor: Tensor) -> Tensor:
    """Moves a tensor to the CPU if its device has no float64. Its dtype is not changed."""
    if tensor.is_cpu or widest_float(tensor.device) is torch.float64:
        return tensor
    return tensor.cpu()


def bytes_of(tensor: Tensor) -> Tensor:
    """A tensor's bytes as a flat uint8 tensor."""
    return tensor.contiguous().unsqueeze(-1).view(torch.uint8).reshape(-1)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A numpy view of a real tensor in host memory.

    `Tensor.numpy` would forbid for good that its storage is resized, which FSDP and offloading do.
    """
    return from_dlpack(to_dlpack(tensor.detach().resolve_neg())).numpy()
