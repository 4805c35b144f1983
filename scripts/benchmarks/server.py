"""How fast and how large the sidecar is. Linux only; about ten minutes.

    python scripts/benchmarks/server.py [speed] [memory] [capacity] [link] [ranks] [week]

Ranks are real processes with real links, which send made-up records and never import torch. A
record is that of a two-layer LSTM over 100 timesteps at the defaults: 400 rows of statistics.
"""

import contextlib
import io
import multiprocessing
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from sidecar.client import identity, open_link
from sidecar.protocol import ring
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.protocol.record import COLUMNS, HEALTH_BY_LAG, Block, Record, Values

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
        blocks.append(
            Block(*series, 0, T, 0, T, 8 + index * T * len(COLUMNS) * 8, values, is_single=True)
        )
    return Record("Net", 0, 0.0, 0, 0, size, tuple(blocks))


def send(link, record, step, random):
    """Every float is new: repeated ones would flatter a dictionary or a compressor."""
    slot = link.reserve(replace(record, step=step, update=step, time=time.time()))
    if slot is None:
        return
    numbers = np.frombuffer(slot.payload, np.float64, 1 + ROWS * len(COLUMNS))
    numbers[0] = np.nan
    rows = numbers[1:].reshape(ROWS, -1)
    rows[:] = BATCH, BATCH * HIDDEN, 0, 0, 0, 0, 0, 0, 0, 0, 0, np.nan, BATCH
    rows[:, 2:6] = np.exp(random.normal(-8, 2, (ROWS, 4)))
    rows[:, COLUMNS.index("worst_sample")] = random.integers(BATCH, size=ROWS)
    for block in record.blocks_of(HEALTH_BY_LAG):
        lags = np.frombuffer(slot.payload, np.float64, 2 * T, block.offset)
        lags[::2], lags[1::2] = BATCH, random.random(T)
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
    link = open_link(Destination(**where, job="benchmark", on_full="block"), RecordConfig())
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
        opened = open_link(Destination(out=folder), RecordConfig())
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


def host_main(first, count, world_size, where, gate, steps):
    """Many ranks in one process, each with a link of its own, at the defaults."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    os.environ.update(WORLD_SIZE=str(world_size), GRAD_SIDECAR_RING_MB="2")
    links, random, plain = [], np.random.default_rng(first), header(False)
    lags = [
        Block(site, name, 0, T, 0, T, plain.size + 16 * T * n, None, HEALTH_BY_LAG.kind)
        for n, (site, name) in enumerate(SERIES)
    ]
    checked = replace(plain, blocks=(*plain.blocks, *lags), size=plain.size + 16 * ROWS)
    for rank in range(first, first + count):
        os.environ["RANK"] = str(rank)
        identity.process_name = lambda rank=rank: f"rank:{rank}:0"
        links.append(open_link(Destination(**where, job="benchmark"), RecordConfig()))
        links[-1].event("sites", {"model": "Net", "sites": ["rnn.l0", "rnn.l1"]})
    gate.wait()
    started = time.monotonic()
    for step in range(steps):
        for each in links:
            if step % each.settings.at("Net", step).every == 0:
                send(each, plain if step % 20 else checked, step, random)
            each.metrics("Net", step, step, 0, *random.random(2).tolist())
            if step == steps // 2:
                each.incident("Net", step, step, 0, "spike", 12.0, "full", None, {}, None)
        time.sleep(max(0, started + 0.1 * (step + 1) - time.monotonic()))
    gate.wait()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda each: each.close(), links))


def ranks(world_size=1024, hosts=4, steps=600):
    """Rings of 2 MiB, a sixteenth of the default, so that a sidecar that lags soon drops steps."""
    with tempfile.TemporaryDirectory() as folder:
        run, where = Path(folder, "run"), {"connect": f"ipc://{folder}/socket"}
        words = [*SIDECAR, "serve", "--out", run, "--bind", where["connect"]]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as sidecar:
            sidecar.stdout.readline()
            gate, each = processes.Barrier(hosts + 1, timeout=300), world_size // hosts
            workers = [
                processes.Process(target=host_main, args=(n, each, world_size, where, gate, steps))
                for n in range(0, world_size, each)
            ]
            try:
                for worker in workers:
                    worker.start()
                gate.wait()
                started, before = time.monotonic(), cpu_seconds(sidecar)
                gate.wait()
                seconds = time.monotonic() - started
                for worker in workers:
                    worker.join()
                cpu, peak = cpu_seconds(sidecar) - before, peak_megabytes(sidecar)
            finally:
                for worker in workers:
                    worker.kill()
                sidecar.terminate()
            counts = sidecar.communicate()[0].decode().splitlines()[0].replace(f" in {run}", "")
    print(
        f"{world_size} ranks, {steps} steps of {1000 * seconds / steps:.0f} ms: {counts}. The "
        f"sidecar took {1000 * cpu / steps:.0f} ms of CPU a step, and {peak:.0f} MB"
    )


def week(max_size=50 * 10**6):
    """Two ranks with steps of 10 ms, in simulated time."""
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.client.rig import read
    from tests.server.simulation import simulate

    day, memory = 24 * 3600 * 100, {}

    def note_memory(builder, member, step):
        memory[step // day] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        peak = simulate(Path(folder), max_size, 7 * day, each_commit=note_memory)
        by_day = np.bincount(np.unique(read(folder, "steps")["step"]) // day).tolist()
    print(
        f"a week under {max_size / 1e6:.0f} MB: {peak / 1e6:.0f} MB at most; stored steps by day "
        f"{by_day}; peak memory by day {list(memory.values())} MB"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, capacity, link, ranks, week)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()
