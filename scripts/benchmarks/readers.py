"""Measures the readers on runs written through the real store.

python scripts/benchmarks/readers.py [--rows 50000000]
"""

import argparse
import multiprocessing
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RANKS, LAYERS, LENGTH, EVERY = 4, 4, 200, 10
ROWS_PER_STEP = RANKS * LAYERS * 2 * LENGTH
STEPS_PER_FILE, MODELS = 40, 70


def build(path: Path, rows: int, models: int = 1) -> None:
    """An LSTM's `h` and `c` on several ranks, with a gradient that decays by about 0.9.

    Several models take turns, and share the rows.
    """
    import numpy as np

    from sidecar.protocol.record import COLUMNS, SCALE_BYTES, Block, Record
    from sidecar.store.entries import Item, MetricsRow, Sealed, Stored
    from sidecar.store.writer import Writer

    random = np.random.default_rng(0)
    names = [(f"rnn.l{layer}", signal) for layer in range(LAYERS) for signal in "hc"]
    stats = np.zeros((len(names), LENGTH, len(COLUMNS)))
    column = {name: stats[..., index] for index, name in enumerate(COLUMNS)}
    column["samples"][:], column["count"][:], column["entering"][:, -1] = 32, 32 * 128, 32
    column["forward_sample"][:] = np.nan
    blocks = tuple(
        Block(site, signal, 0, LENGTH, 0, LENGTH, SCALE_BYTES + index * stats[0].nbytes)
        for index, (site, signal) in enumerate(names)
    )
    writer = Writer(path)
    turns = [
        (f"Net{turn % models}", turn // models * EVERY) for turn in range(-(-rows // ROWS_PER_STEP))
    ]
    for first in range(0, len(turns), STEPS_PER_FILE):
        items = []
        for model, step in turns[first : first + STEPS_PER_FILE]:
            for rank in range(RANKS):
                l2 = 0.9 ** np.arange(LENGTH)[::-1] * random.lognormal(0, 0.2, stats.shape[:2])
                for name, share in (("l2", 1), ("mean", 1e-4), ("std", 0.015), ("abs_max", 0.1)):
                    column[name][:] = l2 * share
                column["worst_sample"][:] = random.integers(32, size=l2.shape)
                payload = struct.pack("<d", np.nan) + stats.tobytes()
                record = Record(model, step, time.time(), step, 0, len(payload), blocks)
                items.append(Item(Stored(0, rank, RANKS, record), payload))
                for each in range(step, step + EVERY):
                    row = MetricsRow(
                        0, rank, model, each, time.time(), each, 0, 1 / (each + 1), 1.0
                    )
                    items.append(Item(row))
            items.append(Item(Sealed(0, model, step)))
        writer.append(items)
        writer.checkpoint()
    writer.checkpoint(finished=True)
    writer.close()


def read_one_step(small: Path, large: Path, rows: int) -> list[list[float]]:
    """Seconds to open each run and read one step, in turns, for steps all through the run."""
    from sidecar.readers import open_run

    seconds: list[list[float]] = [[], []]
    for turn in range(41):
        for found, path, size in zip(seconds, (small, large), (rows // 10, rows), strict=True):
            step = size // ROWS_PER_STEP * turn // 41 * EVERY
            start = time.perf_counter()
            read = len(open_run(path).stats(steps=step))
            found.append(time.perf_counter() - start)
            if read != ROWS_PER_STEP:
                raise RuntimeError(f"step {step} of {path} gave {read} rows")
    return seconds


def refresh(path: Path) -> float:
    """Seconds to diagnose a run again, as `inspect --follow` does."""
    from sidecar.readers import open_run

    run = open_run(path)
    run.diagnose()
    start = time.perf_counter()
    run._later().diagnose()
    return time.perf_counter() - start


def run_command(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "sidecar", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000, help="of stats, in the larger run")
    rows = parser.parse_args().rows
    if rows < 10 * ROWS_PER_STEP:
        parser.error(f"--rows must be at least {10 * ROWS_PER_STEP}")
    # The heavy work runs elsewhere, because a child's peak memory starts from its parent's.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker,
    ):
        small, large = Path(folder, "small"), Path(folder, "large")
        print(f"Writing runs of {rows // 10:,} and {rows:,} rows ...", flush=True)
        worker.submit(build, small, rows // 10).result()
        worker.submit(build, large, rows).result()

        few, many = worker.submit(read_one_step, small, large, rows).result()
        low, middle, high = statistics.quantiles([b / a for a, b in zip(few, many, strict=True)])
        print(
            f"one step: {statistics.median(few) * 1e3:.1f} ms, and "
            f"{statistics.median(many) * 1e3:.1f} ms from the run ten times larger; "
            f"ratio {middle:.2f} (quartiles {low:.2f} to {high:.2f}; target 2)"
        )
        print(f"refresh, {rows:,} rows: {worker.submit(refresh, large).result():.1f} s")
        worker.submit(build, Path(folder, "many"), rows // 10, MODELS).result()
        seconds, peak = run_command("inspect", Path(folder, "many"))
        print(f"inspect, {MODELS} models, {rows // 10:,} rows: {seconds:.1f} s, peak {peak:.0f} MB")
        for name in ("inspect", "report"):
            for path, size in ((small, rows // 10), (large, rows)):
                seconds, peak = run_command(name, path)
                print(f"{name}, {size:,} rows: {seconds:.1f} s, peak {peak:.0f} MB (target 1000)")
        print(f"report.html: {(large / 'report.html').stat().st_size / 1e6:.1f} MB (target 10)")


if __name__ == "__main__":
    main()
