"""What recording and steering add to forward plus backward, as tables in Markdown.

A real sidecar stores every record. After a slash comes the target, and bold misses it.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import memory
import processes
import rows
import torch
from rows import ROWS, Row, Shape
from timing import Twins

from sidecar.native import statistics_in_use
from sidecar.readers import open_run
from sidecar.terms.reasons import DropReason

SECONDS = 0.5  # of steps, in each of a cell's four parts
QUICK_SHAPE = (5, 1, 2, 4)
KEYS = [*ROWS, "ddp", "start-up", "memory-peak", "memory-large", "memory-flat"]
WITHIN_THE_GRADIENTS = ("every-lstm", "every-gru", "every-cell")
OTHER_PEAKS = {
    "defaults-early": "nn.LSTM, a step with a health check",
    "clamp": rows.CLAMPED.title,
    "signals-all": ROWS["signals-all"].title,
}


@contextlib.contextmanager
def sidecar() -> Iterator[str]:
    """Runs a sidecar, and gives its address. Exits if any step was dropped."""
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
        # The model without a recurrence has nothing to store.
        if reasons := set(open_run(out).steps().reason.dropna()) - {DropReason.UNREACHED}:
            sys.exit(f"steps were dropped, so these figures are void: {reasons}")


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings: object) -> None:
    print()
    line(*headings)
    line(*["---"] * len(headings))


def against(figure: float, target: float | None, digits: int = 2) -> str:
    """A figure and its target, as a cell."""
    shown = f"{figure:.{digits}f}"
    if target is None:
        return shown
    if round(figure, digits) > round(target, digits):
        shown = f"**{shown}**"
    return f"{shown} / {target:.{digits}f}"


class Tables:
    """Measures and prints the chosen rows on one device."""

    def __init__(self, arguments: argparse.Namespace, device: str, address: str) -> None:
        self.keys, self.rounds, self.is_quick = arguments.rows, arguments.rounds, arguments.quick
        self.device, self.address = device, address
        self.shapes = [QUICK_SHAPE] if self.is_quick else rows.SHAPES
        self.real_shapes = self.shapes[-3:]

    def print(self) -> None:
        second = self.real_shapes[0]
        with Twins(
            self.device, self.address, 0 if self.is_quick else SECONDS, self.rounds
        ) as twins:
            has_ddp = "ddp" in self.keys and self.device == "cpu"
            self.times(twins, rows.AT_EVERY_SHAPE, self.shapes, has_ddp)
            self.times(twins, rows.AT_THE_FIRST_SHAPE, self.shapes[:1])
            self.times(twins, rows.AT_THE_SECOND_SHAPE, [second])
            self.times(twins, rows.AT_TEN_TIMES_THE_LENGTH, [(10 * second[0], *second[1:])])
        if "memory-peak" in self.keys:
            self.peaks()
        if "memory-large" in self.keys and self.device == "cpu":
            self.large_peaks(second)
        if "memory-flat" in self.keys and self.device == "cpu":
            self.long_run()
        if "start-up" in self.keys and self.device == "cpu":
            self.start_up()

    def times(self, twins: Twins, some: list[Row], shapes: list[Shape], ddp: bool = False) -> None:
        chosen = [row for row in some if row.key in self.keys]
        if chosen or ddp:
            table("(T, batch, input, hidden)", *shapes)
        for row in chosen:
            timings = [twins.time(row, shape) for shape in shapes]
            if row.key == "noise":
                line("nn.LSTM unwatched", *(f"{1e3 * t.plain_seconds:.3g} ms" for t in timings))
            targets = [None] * len(shapes)
            if row.targets and self.device == "cpu" and not self.is_quick:
                targets = row.targets
            line(row.title, *map(against, [timing.ratio for timing in timings], targets))
        if ddp:
            rounds = 3 * self.rounds
            ratios = [processes.two_ranks(twins.workers, s, rounds, self.address) for s in shapes]
            line("nn.LSTM, 2-rank DDP, every step", *(against(ratio, None) for ratio in ratios))

    def peaks(self) -> None:
        table("Peak memory of a step: MB added (multiple)", *self.real_shapes)
        titles = {key: ROWS[key].title for key in WITHIN_THE_GRADIENTS} | OTHER_PEAKS
        with (
            mock.patch.dict(os.environ, memory.PROMPT_RELEASE),
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            for key, title in titles.items():
                cells = []
                for shape in self.real_shapes:
                    measuring = pool.submit(memory.peaks, key, shape, self.device, self.address)
                    plain, ours, gradients = measuring.result()
                    target = gradients / 1e6 if key in WITHIN_THE_GRADIENTS else None
                    cells.append(f"{against((ours - plain) / 1e6, target, 1)} ({ours / plain:.2f})")
                line(title, *cells)

    def large_peaks(self, shape: Shape) -> None:
        steps, batch, *sizes = shape
        shapes = {"length": (10 * steps, batch, *sizes), "batch": (steps, 10 * batch, *sizes)}
        columns = [(f"10 times the {name}", each, 1) for name, each in shapes.items()]
        columns.append(("10 times the modules", shape, 10))
        print("\nPeak MB of a plain step, then what these add: a check, a record, any other step")
        table("", *(title for title, *_ in columns))
        with (
            mock.patch.dict(os.environ, memory.PROMPT_RELEASE),
            # A step would fill the gaps that an earlier row left in the heap, and keep them.
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            for title in memory.LARGE_MODELS:
                cells = []
                for _, each, count in columns:
                    measuring = pool.submit(memory.at_defaults, title, each, count, self.address)
                    plain, *ours = (size / 1e6 for size in measuring.result())
                    cells.append(f"{plain:.0f}: " + ", ".join(f"{n - plain:+.0f}" for n in ours))
                line(title, *cells)

    def long_run(self) -> None:
        marks = [20, 40] if self.is_quick else [2000, 10_000, 20_000]
        table("Resident memory, after", *(f"{mark:,} steps" for mark in marks))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            sizes = pool.submit(memory.over_a_long_run, marks, self.address).result()
        line("nn.LSTM and a cell loop at the defaults", *(f"{s / 1e6:.1f} MB" for s in sizes))

    def start_up(self) -> None:
        if importlib.util.find_spec("transformers") is None:
            print("\nStart-up is not measured: transformers is not installed.")
            return
        table("Start-up", "Plain", "Under `sidecar run`", "Multiple")
        plain, launched = processes.start_up(1 if self.is_quick else 3 * self.rounds)
        seconds = f"{plain:.2f} s", f"{launched:.2f} s"
        line(
            "Importing torch and a Mamba",
            *seconds,
            against(launched / plain, 1.1),
        )


def keys_of(text: str) -> list[str]:
    """The rows that a value of --rows chooses."""
    chosen = []
    for name in text.split(","):
        if not (keys := [key for key in KEYS if name in (key, key.partition("-")[0])]):
            raise argparse.ArgumentTypeError(f"no row {name!r}. There are: {', '.join(KEYS)}")
        chosen += keys
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that there is")
    parser.add_argument(
        "--rows",
        type=keys_of,
        default=KEYS,
        metavar="NAME,...",
        help=f"only these, or all that begin with NAME and a dash: {', '.join(KEYS)}",
    )
    parser.add_argument(
        "--rounds", type=int, default=1, choices=range(1, 1000), metavar="N", help="N times as long"
    )
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    arguments = parser.parse_args()
    devices = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    if arguments.device not in (None, *devices):
        parser.error("torch sees no GPU")
    for device in [arguments.device] if arguments.device else devices:
        hardware = f"{platform.machine()}, {os.cpu_count()} cores"
        if device == "cuda":
            hardware = torch.cuda.get_device_name()
        versions = f"Python {platform.python_version()}, torch {torch.__version__}"
        print(f"\n{device} ({hardware}), {versions}, statistics on the CPU: {statistics_in_use()}")
        start = time.monotonic()
        with sidecar() as address:
            Tables(arguments, device, address).print()
        print(f"\nMeasured in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
