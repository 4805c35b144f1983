"""Times a row's steps in turns with the same steps unwatched.

While a handle is open, torch is patched for the whole process. So the unwatched model runs in a
second process. Half way through, the two swap parts, which cancels any difference between them.
"""

import contextlib
import ctypes
import itertools
import math
import os
import platform
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import models
import torch
from rows import ALL_CORES, BASELINE, CLAMPED, DISCOVERY, ROWS, TENSORS, Row, Shape

from sidecar.hooks import clamp, steer, watch
from sidecar.protocol.settings import ring_bytes

TURN_SECONDS = 0.02
_WARM_UP_SECONDS, _WARM_UP_STEPS = 0.3, range(2, 21)
_FEWEST_STEPS, _MOST_STEPS = 6, 160
_SKIPPED_STEPS = 200  # for the next 200, every second record has a health check
_names = itertools.count()


class Bench:
    """One row's model and data, in this process."""

    def __init__(self, row: Row, shape: Shape, device: str, address: str) -> None:
        steps, batch, inputs, hidden = self.shape = shape
        torch.manual_seed(0)
        self.row, self.device, self.address = row, device, address
        self.model = row.model(inputs, hidden).to(device)
        self.x = torch.randn(steps, batch, inputs, device=device)
        self.slope = torch.randn(steps, batch, hidden, device=device)
        self._handles = contextlib.ExitStack()
        self._steps = 0

    def step(self) -> None:
        """Forward and backward."""
        self._steps += 1
        self.model.zero_grad()
        (self.model(self.x) * self.slope).sum().backward()
        if isinstance(self.model, models.Unrolled):
            self.model.norms()

    def seconds(self, steps: int) -> float:
        """The time that so many steps take together."""
        self._wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        self._wait()
        return time.perf_counter() - start

    def each(self, steps: int) -> list[tuple[int, float]]:
        """The number and the time of each of so many steps."""
        return [(self._steps, self.seconds(1)) for _ in range(steps)]

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def open(self, **options: Any) -> None:
        """Starts doing to the model what the row says."""
        self._steps = 0
        if self.row is BASELINE:
            self.model = models.Unrolled(*self.shape[2:]).to(self.device)
        elif self.row is CLAMPED:
            self._handles.enter_context(steer(self.model, clamp("rnn", "c", 1.0)))
        elif self.row.options is not None:
            name = f"run {os.getpid()}.{next(_names)}"
            options = {"name": name, "job": "benchmark"} | self.row.options | options
            self._recording = watch(self.model, connect=self.address, **options)
            self._handles.enter_context(self._recording)

    def skip_ahead(self) -> None:
        """Has a run at the defaults go on as if it had taken its first steps."""
        if self.row.checks is not None:
            self._recording._watcher.counter.skip(_SKIPPED_STEPS)

    def close(self) -> None:
        """Waits until the sidecar has stored everything."""
        self._handles.close()

    def plan(self, seconds: float, step_seconds: float) -> tuple[int, int]:
        """How many steps to warm up with, and how many to time so that they take `seconds`."""
        if self.row is DISCOVERY:
            return 0, 1
        warm_up = round(_WARM_UP_SECONDS / step_seconds)
        warm_up = min(max(warm_up, _WARM_UP_STEPS[0]), _WARM_UP_STEPS[-1])
        steps = min(max(round(seconds / step_seconds), _FEWEST_STEPS), _MOST_STEPS)
        if self.row is TENSORS:  # a GPU makes them faster than a disk stores them
            fitting = int(0.8 * ring_bytes(tensors=True) / (2 * self.slope.nbytes))
            return 2, max(1, min(steps, fitting - 2))
        return warm_up, self.row.period * math.ceil(steps / self.row.period)


def keep_freed_memory() -> None:
    """Whether glibc gives a step's buffers back is chance, and worth a quarter of a step."""
    if platform.libc_ver()[0] == "glibc" and not os.environ.get("BENCHMARK_DEFAULT_MALLOC"):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


_bench: Bench  # that of a worker process


def _build(key: str, shape: Shape, device: str, address: str) -> float:
    """Makes the worker's bench, and returns the time of its first step."""
    global _bench
    torch.set_num_threads(os.cpu_count() if ROWS[key] is ALL_CORES else 1)
    _bench = Bench(ROWS[key], shape, device, address)
    return _bench.seconds(1)


def _call(method: str, *args: Any) -> Any:
    return getattr(_bench, method)(*args)


class Timing(NamedTuple):
    """A row at one shape."""

    ratio: float
    plain_seconds: float
    """Of one unwatched step."""


class Twins(contextlib.ExitStack):
    """The two worker processes. Only one of them runs at a time."""

    def __init__(self, device: str, address: str, seconds: float, rounds: int) -> None:
        """In each round, each process times about `seconds` of steps in each of its parts."""
        super().__init__()
        self._where, self._seconds, self._rounds = (device, address), seconds, rounds
        self._at_defaults: dict[tuple[Any, Shape], list[tuple[int, float, float]]] = {}
        self.workers = [
            self.enter_context(ProcessPoolExecutor(1, get_context("spawn"), keep_freed_memory))
            for _ in range(2)
        ]

    def time(self, row: Row, shape: Shape) -> Timing:
        """Each step's time over that of the unwatched steps beside it.

        Steps of one kind give their median, as the machine may be shared. At the defaults the
        kinds are then weighted as they occur, and the few recorded steps give their mean.
        """
        if row.checks is None:
            times = self._both_halves(row, shape)
            ratio = statistics.median(ours / plain for _, ours, plain in times)
            return Timing(ratio, statistics.median(plain for *_, plain in times))
        if (row.model, shape) not in self._at_defaults:
            self._at_defaults[row.model, shape] = self._both_halves(row, shape)
        times = self._at_defaults[row.model, shape]
        plain_seconds = statistics.median(plain for *_, plain in times)
        ratios = defaultdict(list)
        for step, ours, plain in times:
            ratios[step % row.period].append(ours / plain)
        checked, recorded = (statistics.mean(ratios.pop(step)) for step in (0, 10))
        before = statistics.median(ratios.pop(9) + ratios.pop(19))
        others = statistics.median(itertools.chain(*ratios.values()))
        ratio = row.checks * checked + (0.1 - row.checks) * recorded + 0.1 * before + 0.8 * others
        return Timing(ratio, plain_seconds)

    def _both_halves(self, row: Row, shape: Shape) -> list[tuple[int, float, float]]:
        rounds = self._rounds * (5 if row is DISCOVERY else 1)
        orders = [self.workers, self.workers[::-1]] * rounds if self._seconds else [self.workers]
        return [each for order in orders for each in self._half(row, shape, *order)]

    def _half(
        self, row: Row, shape: Shape, watched: ProcessPoolExecutor, plain: ProcessPoolExecutor
    ) -> list[tuple[int, float, float]]:
        """For each step: its number, and its time in each of the two processes."""

        def call(worker: ProcessPoolExecutor, method: str, *args: Any) -> Any:
            return worker.submit(_call, method, *args).result()

        first_steps = [each.submit(_build, row.key, shape, *self._where) for each in self.workers]
        step_seconds = min(each.result() for each in first_steps)
        if step_seconds < TURN_SECONDS * 5:  # then a first step is far slower than the next
            step_seconds = min(call(worker, "seconds", 2) / 2 for worker in self.workers)
        warm_up, steps = call(plain, "plan", self._seconds, step_seconds)
        call(watched, "open")
        if warm_up:
            call(watched, "seconds", 1)
            call(watched, "skip_ahead")
            our_seconds = call(watched, "seconds", 1)  # it may be 50 times a plain step's
            warm_up, steps = call(plain, "plan", self._seconds, (our_seconds + step_seconds) / 2)
            call(watched, "seconds", warm_up - 2 if self._seconds else 0)
        turn = max(1, round(TURN_SECONDS / step_seconds))
        times = []
        for start in range(0, steps, turn):
            ours, theirs = (call(w, "each", min(turn, steps - start)) for w in (watched, plain))
            times += [(step, a, b) for (step, a), (_, b) in zip(ours, theirs, strict=True)]
        call(watched, "close")
        return times
