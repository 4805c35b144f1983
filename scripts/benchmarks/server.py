"""How fast and how large the sidecar is. Linux only; about five minutes.

    python scripts/benchmarks/server.py [speed] [memory] [capacity] [link]

Ranks are real processes with real links, which send made-up records and never import torch. A
record is that of a two-layer LSTM over 100 timesteps at the defaults: 400 rows of statistics.
"""

import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from sidecar.client import open_link
from sidecar.protocol import ring
from sidecar.protocol.launch import Choice, Destination
from sidecar.protocol.record import COLUMNS, Block, Record, Values

T, BATCH, HIDDEN = 100, 32, 128
SERIES = [(f"rnn.l{layer}", name) for layer in range(2) for name in "hc"]
ROWS = T * len(SERIES)
REPEATS = 5
SIDECAR = (sys.executable, "-m", "sidecar")
processes = multiprocessing.get_context("forkserver")


def header(tensors):
    blocks, size = [], 8 + ROWS * len(COLUMNS) * 8
    for index, series in enumerate(SERIES):
        values = None
        if tensors:
            values = Values("float32", "float32", (T, BATCH, HIDDEN), size + T * BATCH, size)
            size += T * BATCH + 4 * T * BATCH * HIDDEN
        blocks.append(Block(*series, 0, T, 0, T, 8 + index * T * len(COLUMNS) * 8, values))
    return Record("Net", 0, 0.0, 0, 0, size, tuple(blocks))


def send(link, record, step, random):
    """Every float is new: repeated ones would flatter a dictionary or a compressor."""
    slot = link.reserve(replace(record, step=step, update=step, time=time.time()))
    numbers = np.frombuffer(slot.payload, np.float64, 1 + ROWS * len(COLUMNS))
    numbers[0] = np.nan
    rows = numbers[1:].reshape(ROWS, -1)
    rows[:] = BATCH, BATCH * HIDDEN, 0, 0, 0, 0, 0, 0, 0, 0, 0, np.nan, BATCH
    rows[:, 2:6] = np.exp(random.normal(-8, 2, (ROWS, 4)))
    rows[:, COLUMNS.index("worst_sample")] = random.integers(BATCH, size=ROWS)
    for values in (block.values for block in record.blocks if block.values):
        np.frombuffer(slot.payload, np.uint8, T * BATCH, values.mask_offset)[:] = 1
        grads = np.frombuffer(slot.payload, np.float32, T * BATCH * HIDDEN, values.offset)
        random.standard_normal(out=grads, dtype=np.float32)
    slot.commit()


def rank_main(rank, world_size, where, gate, phases, tensors, ring_mb, pause, remote):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), GRAD_SIDECAR_RING_MB=str(ring_mb))
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (ranks that block say so)
    if world_size > 8:
        os.nice(10)  # on a small machine, so many would crowd out the sidecar
    if remote:  # where the sidecar will not find it, as on another host
        ring.ring_folder = lambda: Path(remote)
    link = open_link(Destination(**where, job="benchmark", on_full="block"), Choice())
    record, random = header(tensors), np.random.default_rng(rank)
    for steps in phases:
        gate.wait()
        for step in steps:
            send(link, record, step, random)
            time.sleep(pause)
        gate.wait()
    gate.wait()
    link.close()
    gate.wait()


@contextlib.contextmanager
def job(ranks, phases, *, tensors=False, ring_mb=32, pause=0.0, remote=False):
    """Yields the sidecar, its folder, and a barrier before and after each phase and the close."""
    with tempfile.TemporaryDirectory() as folder:
        run, key = Path(folder, "run"), str(Path(folder, "key"))
        bind = ["--bind", f"ipc://{folder}/socket"]
        if remote:
            subprocess.run([*SIDECAR, "keygen", key], check=True, capture_output=True)
            bind = ["--bind", "tcp://127.0.0.1:0", "--key", key]
        words = [*SIDECAR, "serve", "--out", run, *bind]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as sidecar:
            where = {
                "connect": sidecar.stdout.readline().split()[-1],
                "key": key if remote else None,
            }
            gate = processes.Barrier(ranks + 1, timeout=120)
            shared = ranks, where, gate, phases, tensors, ring_mb, pause, remote and folder
            workers = [processes.Process(target=rank_main, args=(n, *shared)) for n in range(ranks)]
            try:
                for worker in workers:
                    worker.start()
                yield sidecar, run, gate.wait
            finally:
                for worker in workers:
                    worker.kill()
                    worker.join()
                sidecar.send_signal(signal.SIGCONT)
                sidecar.terminate()
                sidecar.communicate()


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def speed():
    """Full rings to finished files, journal and fsyncs included, against pq.write_table."""
    import pyarrow.parquet as pq

    for table, ranks, steps in (("stats", 1, 4000), ("stats", 8, 500), ("tensors", 2, 24)):
        ratios, alone, by_cpu, rates = [], [], [], []
        for _ in range(REPEATS):
            options = {"tensors": table == "tensors", "ring_mb": 400 // ranks}
            with job(ranks, [(), range(steps)], **options) as (sidecar, run, wait):
                wait(), wait()
                time.sleep(0.5)  # the ranks have started, and now connect
                sidecar.send_signal(signal.SIGSTOP)
                wait(), wait()
                started, before = time.perf_counter(), cpu_seconds(sidecar)
                sidecar.send_signal(signal.SIGCONT)
                wait(), wait()
                ours, bare = time.perf_counter() - started, {}
                our_cpu, bare_cpu = cpu_seconds(sidecar) - before, 0.0
                for name in ("stats", "aggregate", "tensors", "steps"):
                    rows = pq.read_table(run / name)
                    assert name != table or rows.num_rows == ranks * steps * ROWS
                    started, before = time.perf_counter(), time.process_time()
                    pq.write_table(rows, run.with_name("bare"))
                    bare[name] = time.perf_counter() - started
                    bare_cpu += time.process_time() - before
            ratios.append(sum(bare.values()) / ours)
            alone.append(bare[table] / ours)
            by_cpu.append(bare_cpu / our_cpu)
            rates.append(ranks * steps / ours)
        rate = statistics.median(rates)
        print(
            f"{table}, {ranks} ranks: {spread(ratios)} times the speed of bare pyarrow on the same "
            f"rows, and {spread(by_cpu)} by CPU time; {spread(alone)} if pyarrow writes `{table}` "
            f"alone; {rate * ROWS:,.0f} rows/s, "
            f"{rate * header(table == 'tensors').size / 1e6:.0f} MB/s"
        )


def memory():
    for remote in (False, True):
        phases = [range(0, 10), range(10, 40), range(40, 100)]
        with job(256, phases, ring_mb=1, pause=0.3, remote=remote) as (sidecar, _, wait):
            peaks = []
            for steps in phases:
                wait(), wait()
                peaks.append(
                    f"{peak_megabytes(sidecar):.0f} MB by {256 * steps.stop * ROWS:,} rows"
                )
            wait(), wait()
        print(f"256 ranks, {'TCP with a key' if remote else 'rings'}: peak {', '.join(peaks)}")


def capacity():
    """CPU time of the sidecar for each record, when records trickle in as they do in training."""
    ranks, steps = 64, 100
    for remote in (False, True):
        with job(ranks, [range(steps)], pause=0.1, remote=remote) as (sidecar, _, wait):
            wait()
            before = cpu_seconds(sidecar)
            wait(), wait(), wait()
            rate = ranks * steps / (cpu_seconds(sidecar) - before)
        print(
            f"{'TCP with a key' if remote else 'rings'}: {rate:,.0f} records per second of one "
            f"core. At every=10, that is {rate:,.0f} ranks that take 100 ms a step, or "
            f"{rate / 10:,.0f} that take 10 ms"
        )


def link():
    with tempfile.TemporaryDirectory() as folder:
        opened = open_link(Destination(out=folder), Choice())
        record, times = header(False), []
        for step in range(1000):
            each = replace(record, step=step)
            started = time.perf_counter()
            opened.reserve(each).commit()
            times.append(1e6 * (time.perf_counter() - started))
            time.sleep(0.002)
        opened.close()
    median, worst = np.percentile(times, [50, 99])
    print(f"reserve and commit: {median:.0f} µs, and {worst:.0f} µs at the 99th percentile")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, capacity, link)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()
