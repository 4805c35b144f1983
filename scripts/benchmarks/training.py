"""What recording and steering add to forward plus backward.

Each contender is timed in turns with the same model unwatched, and a real sidecar stores every
record. A cell shows the median ratio, and its quartiles.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sidecar.hooks import clamp, steer, watch
from sidecar.protocol.settings import ring_bytes
from sidecar.readers import open_run

Shape = tuple[int, int, int, int]  # timesteps, batch, input, hidden
SHAPES: list[Shape] = [(200, 1, 6, 32), (100, 32, 64, 128), (35, 20, 650, 650), (256, 32, 256, 256)]
QUICK_SHAPES: list[Shape] = [(2, 1, 2, 4)]
BLOCK_SECONDS = 0.1
_names = itertools.count()


class Fused(nn.Module):
    def __init__(self, inputs: int, hidden: int, kind: type[nn.RNNBase] = nn.LSTM) -> None:
        super().__init__()
        self.rnn = kind(inputs, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class Loop(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.rnn, self.states = nn.LSTMCell(inputs, hidden), None

    def forward(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for x_t in x:
            state = self.rnn(x_t, state)
            outputs.append(state[0])
            for part in state if self.states is not None else ():
                part.retain_grad()
                self.states.append(part)
        return torch.stack(outputs)


@dataclass
class Contender:
    name: str
    model: Callable[[int, int], nn.Module] = Fused
    options: dict[str, Any] | None = field(default_factory=lambda: {"every": 1})
    """For `watch`. None for the clamp and the baseline."""


BASELINE = Contender("the baseline: a loop with `retain_grad`", options=None)
EVERY_STEP = Contender("nn.LSTM, every step")
CELLS = Contender("LSTMCell loop, every step", Loop)
CLAMPED = Contender("nn.LSTM with `clamp` on `c`", options=None)
TENSORS = Contender("nn.LSTM, tensors, every step", options={"every": 1, "tensors": True})
CONTENDERS = [
    Contender("nn.LSTM, a step that is not recorded", options={"every": 10**9}),
    Contender("nn.LSTM, defaults, mean over steps", options={}),
    *(EVERY_STEP, BASELINE, CELLS, CLAMPED),
    Contender("nn.GRU, every step", lambda *sizes: Fused(*sizes, nn.GRU)),
    Contender("nn.LSTM, `state,reach`, every step", options={"every": 1, "signals": "state,reach"}),
    Contender("nn.LSTM, `all`, every step", options={"every": 1, "signals": "all"}),
    TENSORS,
]


class Bench:
    def __init__(self, contender: Contender, shape: Shape, device: str, address: str) -> None:
        steps, batch, inputs, hidden = shape
        self.contender, self.device, self.address = contender, device, address
        self.model = contender.model(inputs, hidden).to(device)
        self.loop = Loop(inputs, hidden).to(device) if contender is BASELINE else None
        self.x = torch.randn(steps, batch, inputs, device=device)
        self.slope = torch.randn(steps, batch, hidden, device=device)

    def step(self, instrumented: bool = False) -> None:
        loop = self.loop if instrumented else None
        model = self.model if loop is None else loop
        for parameter in model.parameters():
            parameter.grad = None
        if loop is not None:
            loop.states = []
        (model(self.x) * self.slope).sum().backward()
        if loop is not None:
            # CUDA's fused cell makes h and c in one node, so the last c gets no gradient.
            grads = [state.grad for state in loop.states if state.grad is not None]
            torch.stack([grad.norm() for grad in grads]).tolist()

    def seconds(self, steps: int, instrumented: bool = False) -> float:
        """The mean, so that recorded and other steps weigh as they occur."""
        self.wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step(instrumented)
        self.wait()
        return (time.perf_counter() - start) / steps

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def attached(self) -> contextlib.AbstractContextManager[Any]:
        if self.contender is CLAMPED:
            return steer(self.model, clamp("rnn", "c", 1.0))
        if self.contender.options is None:
            return contextlib.nullcontext()
        name = f"run {os.getpid()}.{next(_names)}"
        where = {"connect": self.address, "name": name, "job": "benchmark"}
        return watch(self.model, **where, **self.contender.options)

    def block(self, seconds: float, step_seconds: float, instrumented: bool = False) -> int:
        """How many steps to time together, so that they take about `seconds`."""
        steps = max(1, round(seconds / step_seconds))
        if self.contender.options == {}:
            return -(-steps // 10) * 10  # every tenth is recorded
        if instrumented and self.contender is TENSORS:
            # A GPU makes tensors faster than a disk stores them, so a block must fit in the ring,
            # beside the two steps before it. The ring is empty again when a round begins.
            h_and_c = 2 * self.slope.nbytes
            return max(1, min(steps, int(0.8 * ring_bytes(tensors=True) / h_and_c) - 2))
        return steps

    def ratios(self, rounds: int, seconds: float = BLOCK_SECONDS) -> list[float]:
        """For each round, an instrumented step's time over that of the plain steps around it."""
        self.seconds(2)
        steps, our_steps = self.block(seconds, self.seconds(1)), 0
        ratios, after = [], self.seconds(steps)
        for _ in range(rounds):
            with self.attached():
                self.step(instrumented=True)  # a site's first recorded step copies more
                if not our_steps:  # on a GPU, they may take 50 times as long as plain ones
                    our_steps = self.block(seconds, self.seconds(1, True), instrumented=True)
                ours = self.seconds(our_steps, instrumented=True)
            self.step()
            before, after = after, self.seconds(steps)
            ratios.append(2 * ours / (before + after))
        return ratios


def keep_freed_memory() -> None:
    """Whether glibc gives a step's buffers back is chance, and worth a quarter of a step."""
    if platform.libc_ver()[0] == "glibc" and not os.environ.get("BENCHMARK_DEFAULT_MALLOC"):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@contextlib.contextmanager
def sidecar() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        address, out = f"ipc://{folder}/socket", f"{folder}/run"
        command = [sys.executable, "-m", "sidecar", "serve", "--out", out, "--bind", address]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while not os.path.exists(f"{folder}/socket") and server.poll() is None:
                time.sleep(0.05)
            yield address
        finally:
            server.terminate()
            server.wait()
        steps = open_run(out).steps()
        if set(steps.status) - {"stored"}:
            sys.exit(f"steps were dropped, so these figures are void: {set(steps.reason.dropna())}")


def spread(ratios: list[float]) -> str:
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings: object) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def one_rank(rank: int, port: int, shape: Shape, rounds: int, out: str) -> list[float]:
    torch.set_num_threads(1)
    keep_freed_memory()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    bench = Bench(EVERY_STEP, shape, "cpu", "")
    bench.model = nn.parallel.DistributedDataParallel(bench.model)
    steps, ratios = 60 if shape[1] == 1 else 3, []
    for number in range(rounds):
        bench.seconds(2)
        before = bench.seconds(steps)
        with watch(bench.model, connect=out, name=f"ddp {port}.{number}", job="benchmark", every=1):
            bench.step()
            ratios.append(bench.seconds(steps) / before)
        dist.barrier()
    dist.destroy_process_group()
    return ratios


def two_ranks(shape: Shape, rounds: int) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with sidecar() as address, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        ranks = [pool.submit(one_rank, rank, port, shape, rounds, address) for rank in range(2)]
        return next(iter([rank.result() for rank in ranks]))


def peak(bench: Bench) -> int:
    """The most memory that a step takes, beyond what was in use before it."""
    bench.model.zero_grad()
    if bench.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        bench.step()
        return torch.cuda.max_memory_allocated() - before

    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    bench.step()
    return max(status("VmHWM") - before, 4096)  # a tiny step may touch no new page


def peaks(number: int, shape: Shape, device: str, address: str) -> tuple[int, int]:
    torch.set_num_threads(1)
    bench = Bench(CONTENDERS[number], shape, device, address)
    bench.seconds(2)
    plain = peak(bench)
    with bench.attached():
        bench.seconds(2)
        return plain, peak(bench)


def memory_and_length(device: str, address: str, rounds: int, large: list[Shape]) -> None:
    # With these, freed memory goes back to the system at once, and the resident size is the truth.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TRIM_THRESHOLD_": "4096"}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def measured(contender: Contender, shape: Shape) -> tuple[int, int]:
            return pool.submit(peaks, CONTENDERS.index(contender), shape, device, address).result()

        table("Peak memory of a step, as a multiple", *large)
        for contender in (EVERY_STEP, CELLS, CLAMPED, CONTENDERS[-2]):
            found = [measured(contender, shape) for shape in large]
            row(contender.name, *(f"{ours / plain:.2f}" for plain, ours in found))
        shapes = [large[0], (10 * large[0][0], *large[0][1:])]
        table(f"From {shapes[0]} to {shapes[1]}", "time", "unwatched", "memory", "unwatched")
        for contender in (EVERY_STEP, CELLS):
            sizes = [measured(contender, shape) for shape in shapes]
            short, long = (Bench(contender, shape, device, address) for shape in shapes)
            plain = [long.seconds(1) / short.seconds(10) for _ in range(rounds)]
            with short.attached(), long.attached():
                short.step(), long.step()
                ours = [long.seconds(1) / short.seconds(10) for _ in range(rounds)]
            grown = [f"{b / a:.1f}" for a, b in zip(*sizes, strict=True)]
            row(contender.name, spread(ours), spread(plain), *grown[::-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that there is")
    parser.add_argument("--rounds", type=int, default=11, choices=range(2, 1000), metavar="N")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    arguments = parser.parse_args()
    shapes, seconds = (QUICK_SHAPES, 0.0) if arguments.quick else (SHAPES, BLOCK_SECONDS)
    torch.set_num_threads(1)
    keep_freed_memory()
    devices = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    if arguments.device not in (None, *devices):
        parser.error("torch sees no GPU")
    for device in [arguments.device] if arguments.device else devices:
        hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
        print(f"\n{device} ({hardware}), torch {torch.__version__}, {arguments.rounds} rounds")
        with sidecar() as address:
            table("(T, batch, input, hidden)", *shapes)
            benches = [Bench(EVERY_STEP, shape, device, address) for shape in shapes]
            times = [statistics.median(bench.seconds(1) for _ in range(21)) for bench in benches]
            row("nn.LSTM unwatched", *(f"{1000 * seconds:.3g} ms" for seconds in times))
            for contender in CONTENDERS:
                benches = [Bench(contender, shape, device, address) for shape in shapes]
                ratios = (bench.ratios(arguments.rounds, seconds) for bench in benches)
                row(contender.name, *map(spread, ratios))
            if device == "cpu":
                found = (spread(two_ranks(shape, arguments.rounds)) for shape in shapes)
                row("nn.LSTM, 2-rank DDP, every step", *found)
            memory_and_length(device, address, arguments.rounds, shapes[-3:])


if __name__ == "__main__":
    main()
