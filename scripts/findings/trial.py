"""One training as `sidecar run` records it, what `sidecar inspect` says, and what its fix does.

Importing torch takes longer than most of these trainings. So each rank is a fork of this process,
and starts recording as the command's own ranks do.
"""

import hashlib
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from everyday import TRAININGS
from tasks import TASKS
from train import train

from sidecar.hooks._launched import activate
from sidecar.protocol.launch import Destination, Launch, RecordConfig
from sidecar.readers import open_run

FIXED = ("exploding", "vanishing", "truncated", "saturated", "learning_rate", "dead")
STATUSES = ("healthy", "unknown")
_INCIDENTS = ("spike", "nonfinite")  # true of a sick run, whatever its cause
_PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Trial:
    name: str
    seed: int
    status: str
    alarms: tuple[str, ...]
    """The codes of its warnings and faults."""
    score: float | None = None
    """Of a task: its final loss, as a share of that of a model which ignores its input."""
    fixed_score: float | None = None
    """The same after the fix of its first cause, if it got one of `FIXED`."""

    @property
    def truth(self) -> str:
        return (TASKS | TRAININGS)[self.name].truth

    @property
    def is_sound(self) -> bool:
        return self.truth in STATUSES

    @property
    def counts(self) -> bool:
        """False if a sound task did not learn with this seed, or a sick one did."""
        return self.score is None or self.is_sound == (self.score < TASKS[self.name].goal)

    @property
    def is_right(self) -> bool:
        if self.is_sound:
            return not self.alarms
        return set(self.alarms).difference(_INCIDENTS) == {self.truth}

    @property
    def is_rescued(self) -> bool:
        return self.fixed_score is not None and self.fixed_score < TASKS[self.name].goal


def prepare() -> None:
    """Does once, before any fork, what torch would do at each process's first optimizer step."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


def try_one(name: str, seed: int, folder: Path) -> Trial:
    """Trainings that `folder` already has are used again. The diagnosis is always made anew."""
    run = folder / f"{name}-{seed}"
    score = _score(name, seed, folder / f"{run.name}.score", run=run)
    deadline = time.monotonic() + _PATIENCE
    while (diagnosis := open_run(run).diagnose()).state == "live" and time.monotonic() < deadline:
        time.sleep(0.5)
    alarms = [finding for finding in diagnosis.findings if finding.level != "note"]
    fix, fixed_score = next((alarm.fix for alarm in alarms if alarm.code in FIXED), None), None
    if fix is not None and name in TASKS:
        key = hashlib.sha256(fix.encode()).hexdigest()[:8]
        fixed_score = _score(name, seed, folder / f"{run.name}.{key}", fix=fix)
    codes = tuple(dict.fromkeys(str(alarm.code) for alarm in alarms))
    return Trial(name, seed, diagnosis.status, codes, score, fixed_score)


def _score(
    name: str, seed: int, file: Path, run: Path | None = None, fix: str = ""
) -> float | None:
    """Trains, unless `file` has the score already. Records into `run`, if that is given."""
    if not file.exists():
        if run is not None:
            shutil.rmtree(run, ignore_errors=True)  # what an interrupted training left
        work = partial(train, TASKS[name], seed, fix) if name in TASKS else TRAININGS[name].run
        size, fork = (TASKS | TRAININGS)[name].ranks, multiprocessing.get_context("fork")
        Path(f"{file}.ranks").unlink(missing_ok=True)
        arguments = [(work, seed, rank, size, file, run) for rank in range(size)]
        ranks = [fork.Process(target=_rank, args=each, daemon=True) for each in arguments]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(_PATIENCE)
        if any(rank.exitcode != 0 for rank in ranks):
            raise SystemExit(f"{name} failed with seed {seed}")
    return float(file.read_text()) if name in TASKS else None


def _rank(
    work: Callable[[], object], seed: int, rank: int, size: int, file: Path, run: Path | None
) -> None:
    if size > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{file}.ranks", rank=rank, world_size=size)
    if run is not None:
        activate(Launch(destination=Destination(out=str(run), job=run.name), config=RecordConfig()))
    torch.manual_seed(seed)
    score = work()
    if rank == 0:
        file.write_text(str(score))
