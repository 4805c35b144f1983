"""One training under `sidecar run`, what `sidecar inspect` says of it, and what its fix does."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from task import Task
from tasks import TASKS
from train import train

from sidecar.cli.main import main as sidecar

CAUSES = ("exploding", "vanishing", "truncated", "saturated", "learning_rate", "dead")
_INCIDENTS = ("spike", "nonfinite")  # true of a sick run, whatever its cause


@dataclass(frozen=True)
class Trial:
    name: str
    seed: int
    score: float
    alarms: tuple[str, ...]
    """The codes of its warnings and faults."""
    fixed_score: float | None
    """After the fix of its first cause. None if it got no such finding."""

    @property
    def task(self) -> Task:
        return TASKS[self.name]

    @property
    def is_healthy(self) -> bool:
        return self.task.truth == "healthy"

    @property
    def counts(self) -> bool:
        """False if a healthy task did not learn with this seed, or a sick one did."""
        return self.is_healthy == (self.score < self.task.goal)

    @property
    def is_right(self) -> bool:
        if self.is_healthy:
            return not self.alarms
        return set(self.alarms).difference(_INCIDENTS) == {self.task.truth}

    @property
    def is_rescued(self) -> bool:
        return self.fixed_score is not None and self.fixed_score < self.task.goal


def try_task(name: str, seed: int, folder: Path) -> Trial:
    """Trainings that `folder` already has are used again. The diagnosis is always made anew."""
    run = folder / f"{name}-{seed}"
    score = _remembered(folder / f"{run.name}.score", lambda: _record(name, seed, run))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        sidecar(["inspect", "--json", str(run)], standalone_mode=False)
    findings = json.loads(printed.getvalue())["findings"]
    alarms = [finding for finding in findings if finding["level"] != "note"]
    fix = next((alarm["fix"] for alarm in alarms if alarm["code"] in CAUSES), None)
    fixed_score = None
    if fix is not None:
        key = hashlib.sha256(fix.encode()).hexdigest()[:8]
        fixed_score = _remembered(folder / f"{run.name}.{key}", lambda: _fixed(name, seed, fix))
    codes = dict.fromkeys(str(alarm["code"]) for alarm in alarms)
    return Trial(name, seed, score, tuple(codes), fixed_score)


def _remembered(file: Path, compute: Callable[[], float]) -> float:
    if not file.exists():
        file.write_text(str(compute()))
    return float(file.read_text())


def _record(name: str, seed: int, run: Path) -> float:
    shutil.rmtree(run, ignore_errors=True)  # what an interrupted training left
    launcher = [sys.executable, "-m", "sidecar", "run", "--out", str(run), "--"]
    return _score([*launcher, *_command(name, seed)])


def _fixed(name: str, seed: int, fix: str) -> float:
    if TASKS[name].ranks > 1:
        return _score([*_command(name, seed), "--fix", fix])
    torch.set_num_threads(1)
    return train(TASKS[name], seed, fix)


def _command(name: str, seed: int) -> list[str]:
    python = [sys.executable]
    if (ranks := TASKS[name].ranks) > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        python += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return [*python, str(Path(__file__).with_name("train.py")), name, "--seed", str(seed)]


def _score(command: list[str]) -> float:
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])
