"""The rows that time whole processes: two ranks under DDP, and the start of a script."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from rows import ROWS, Shape
from timing import Bench
from torch import nn

_IMPORTS = "import torch, time; from transformers import MambaForCausalLM; print(time.time())"


def _one_rank(rank: int, folder: str, shape: Shape, rounds: int, address: str) -> float:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    bench = Bench(ROWS["every-lstm"], shape, "cpu", address)
    bench.model = nn.parallel.DistributedDataParallel(bench.model)
    steps, ratios = 60 if shape[1] == 1 else 3, []
    bench.seconds(2)
    for number in range(rounds):
        plain = bench.seconds(steps)
        bench.open(name=f"ddp {os.path.basename(folder)}.{number}")
        bench.step()
        ratios.append(bench.seconds(steps) / plain)
        bench.close()
        dist.barrier()
    dist.destroy_process_group()
    return statistics.median(ratios)


def two_ranks(workers: list[ProcessPoolExecutor], shape: Shape, rounds: int, address: str) -> float:
    """The cost of recording every step. Watched and unwatched blocks take turns."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            worker.submit(_one_rank, rank, folder, shape, rounds, address)
            for rank, worker in enumerate(workers)
        ]
        return statistics.mean(rank.result() for rank in ranks)


def _seconds_to_import(launcher: list[str]) -> float:
    start, command = time.time(), [*launcher, sys.executable, "-c", _IMPORTS]
    return float(subprocess.run(command, capture_output=True, check=True).stdout) - start


def start_up(rounds: int) -> tuple[float, float]:
    """The seconds from the command to the end of a script's imports: plain, and launched."""
    plain, launched = [], []
    for _ in range(rounds):
        plain.append(_seconds_to_import([]))
        with tempfile.TemporaryDirectory() as folder:
            launcher = [sys.executable, "-m", "sidecar", "run", "--out", f"{folder}/run", "--"]
            launched.append(_seconds_to_import(launcher))
    return statistics.median(plain), statistics.median(launched)
