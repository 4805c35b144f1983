"""The peak memory of a step, and the memory of a long run. Each runs in a process of its own."""

import ctypes
import gc
import platform
import re
from pathlib import Path
from typing import NamedTuple

import models
import torch
from rows import ROWS, Row, Shape
from timing import Bench
from torch import nn

from sidecar.hooks import watch

PROMPT_RELEASE = {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TRIM_THRESHOLD_": "4096"}
"""With these, freed memory goes back to the system at once, and the resident size is the truth."""


LARGE_MODELS = {
    "nn.LSTM": models.Fused,
    "LSTMCell loop": models.CellLoop,
    "LSTMCell loop, checkpointed": models.Checkpointed,
    "Hand-written LSTM": models.HandWritten,
}


class Peaks(NamedTuple):
    """In bytes."""

    plain: int
    ours: int
    gradients: int
    """Those of the states at every timestep, which is what recording reduces."""


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _peak(bench: Bench) -> int:
    """The most memory that a step takes, beyond what was in use before it."""
    bench.model.zero_grad()
    if bench.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        bench.step()
        return torch.cuda.max_memory_allocated() - before
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # or the step fits in the gaps that earlier rows left
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    bench.step()
    return max(_status("VmHWM") - before, 4096)  # a tiny step may touch no new page


def peaks(key: str, shape: Shape, device: str, address: str) -> Peaks:
    """Measures the third watched step. Where health checks are on, that step has one."""
    torch.set_num_threads(1)
    bench = Bench(ROWS[key], shape, device, address)
    bench.step()
    plain = _peak(bench)
    if bench.row.period > 1:
        bench.open(every=1, start_step=8)
    else:
        bench.open()
    bench.seconds(2)
    ours = _peak(bench)
    bench.close()
    states = 1 if isinstance(getattr(bench.model, "rnn", None), nn.GRU) else 2
    return Peaks(plain, ours, states * bench.slope.nbytes)


class Summed(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return sum(model(x) for model in self)


def at_defaults(title: str, shape: Shape, count: int, address: str) -> list[int]:
    """The peaks of `count` models: plain, with a health check, only recorded, and not recorded."""
    torch.set_num_threads(1)

    def make(*sizes: int) -> nn.Module:
        return Summed(LARGE_MODELS[title](*sizes) for _ in range(count))

    bench = Bench(Row("", title, {}, model=make), shape, "cpu", address)
    bench.step()
    plain = _peak(bench)
    bench.open(every=5)  # steps 0 and 10 have a check
    bench.seconds(2)
    other = _peak(bench)
    bench.seconds(2)
    recorded = _peak(bench)
    bench.seconds(4)
    checked = _peak(bench)
    bench.close()
    return [plain, checked, recorded, other]


def over_a_long_run(marks: list[int], address: str) -> list[int]:
    """The process's own resident bytes, without the ring, after each of so many steps."""
    torch.set_num_threads(1)
    model = nn.Sequential(models.Fused(4, 8), models.CellLoop(8, 8))
    optimizer, sizes = torch.optim.SGD(model.parameters(), 1e-3), []
    with watch(model, connect=address, name="long run", job="benchmark"):
        for step in range(1, marks[-1] + 1):
            optimizer.zero_grad()
            model(torch.randn(3, 4, 4)).square().mean().backward()
            optimizer.step()
            if step in marks:
                sizes.append(_status("RssAnon"))
    return sizes
