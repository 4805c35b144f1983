"""The functions of `torch.cuda` and `torch.backends.cudnn` that the CPU build lacks."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.mock_cuda import loading
from tests.mock_cuda.controls import variable

NAME = "Test device in host memory"
SYNC_DEBUG_MODES = ["default", "warn", "error"]


class Generator:
    """The device's default generator. For one seed it draws other numbers than the CPU's."""

    def __init__(self):
        self.host = torch.Generator()
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.host.manual_seed(seed ^ 0x5EED)
        self.was_reset = True  # cuDNN then seeds its dropout anew
        return self

    def initial_seed(self):
        return self.host.initial_seed() ^ 0x5EED

    def get_state(self):
        return self.host.get_state()

    def set_state(self, state):
        self.host.set_state(state)
        self.was_reset = True


generator = Generator()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, device="cuda")


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return super().__new__(cls, device="cuda")


class Runtime:
    """What `torch.cuda.cudart()` gives. Its functions return CUDA's error codes."""

    def cudaHostRegister(self, address, size, flags):
        loading.native.mock_pin(ctypes.c_void_p(address), ctypes.c_size_t(size))
        return 0

    def cudaHostUnregister(self, address):
        loading.native.mock_unpin.restype = ctypes.c_bool
        not_registered = 713
        return 0 if loading.native.mock_unpin(ctypes.c_void_p(address)) else not_registered


def set_sync_debug_mode(mode):
    if isinstance(mode, str):
        mode = SYNC_DEBUG_MODES.index(mode)
    variable("sync_debug_mode").value = mode


def reset_peak_memory_stats(device=None):
    variable("peak_allocated").value = variable("allocated").value


def native_dropout(x, p, train):
    """The CPU's kernel takes no generator, so it would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def new_storage(kind, *args, **kwargs):
    """The CPU build cannot make a CUDA storage directly, which `torch.load` and `deepcopy` do."""
    if torch.device(kwargs.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device="cuda").untyped_storage()


def _constant(value):
    return lambda *args, **kwargs: value


_CUDA = {
    "_initialized": True,
    "_exchange_device": _constant(0),
    "_maybe_exchange_device": _constant(0),
    "is_available": _constant(True),
    "is_bf16_supported": _constant(True),
    "is_current_stream_capturing": _constant(False),
    "device_count": _constant(1),
    "current_device": _constant(0),
    "set_device": _constant(None),
    "empty_cache": _constant(None),
    "get_device_name": _constant(NAME),
    "get_device_capability": _constant((8, 0)),
    "default_generators": (generator,),
    "cudart": Runtime,
    "Stream": Stream,
    "Event": Event,
    "stream": lambda stream: nullcontext() if stream is None else stream,
    "current_stream": lambda device=None: torch.accelerator.current_stream(),
    "synchronize": lambda device=None: torch.accelerator.synchronize(),
    "set_sync_debug_mode": set_sync_debug_mode,
    "get_sync_debug_mode": lambda: variable("sync_debug_mode").value,
    "memory_allocated": lambda device=None: variable("allocated").value,
    "max_memory_allocated": lambda device=None: variable("peak_allocated").value,
    "reset_peak_memory_stats": reset_peak_memory_stats,
}
_library = torch.library.Library("aten", "IMPL")


def install():
    ctypes.c_void_p.in_dll(loading.native, "mock_generator").value = generator.host._cdata
    vars(torch.cuda).update(_CUDA)
    vars(torch.cuda.random).update(device_count=_constant(1), current_device=_constant(0))
    torch.UntypedStorage.__new__ = new_storage
    _library.impl("native_dropout", native_dropout, "CUDA")

    # DDP times its steps with a timer that only the CUDA build has.
    torch.distributed.Logger.set_runtime_stats_and_log = _constant(None)

    torch._C._has_cudnn = True
    torch._C._cuda_get_cudnn_benchmark_limit = _constant(10)
    torch._C._cuda_set_cudnn_benchmark_limit = _constant(None)
    torch._use_cudnn_rnn_flatten_weight = _constant(True)
    torch.backends.cudnn.m._init = _constant(True)
    modes = SimpleNamespace(rnn_relu=0, rnn_tanh=1, lstm=2, gru=3)
    torch.backends.cudnn.rnn.m._cudnn = SimpleNamespace(RNNMode=modes)
