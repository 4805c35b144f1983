"""Real sidecars and fake ranks for a test, all of which end with it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pytest
from click.testing import CliRunner

from sidecar.cli.main import main
from sidecar.store.counts import read_columns
from sidecar.store.snapshot import open_snapshot
from sidecar.store.tables import TABLES
from sidecar.store.verify import problems

SIDECAR = (sys.executable, "-m", "sidecar")
FAKE_RANK = (sys.executable, "-m", "tests.client.fakes")
_KEYS = ("attempt", "model", "step", "rank", "site", "signal", "sequence", "t")


def wait_for(condition, seconds=90):
    deadline, pause = time.monotonic() + seconds, 0.03
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
        pause = min(1.3 * pause, 0.2)  # a condition may read a whole run
    return result


def without_forecast(text):
    """Leaves out the line on a run's growth, which a short run prints only on a slow machine."""
    return re.sub(r"grad-sidecar: the run will grow by .*\n", "", text)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read(run, table):
    """Files and tail, in key order."""
    snapshot = open_snapshot(run)
    whole = pa.concat_tables(read_columns(snapshot, table, TABLES[table].schema.names))
    keys = [(key, "ascending") for key in _KEYS if key in whole.column_names]
    return whole if table == "events" else whole.sort_by(keys)


def events(run, kind):
    rows = [row for row in read(run, "events").to_pylist() if row["kind"] == kind]
    return [row | json.loads(row["detail"]) for row in rows]


def accounts(run, rank=0, attempt=0):
    """The stored steps, and the dropped ones with their reasons, of a run that verifies."""
    assert problems(open_snapshot(run)) == []
    rows = read(run, "steps").to_pylist()
    rows = [row for row in rows if (row["rank"], row["attempt"]) == (rank, attempt)]
    stored = [row["step"] for row in rows if row["status"] == "stored"]
    return stored, {row["step"]: row["reason"] for row in rows if row["status"] == "dropped"}


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def private_sidecars(run):
    """The pids of the sidecars that were started for this test's folder."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cmdline").read_bytes().endswith(b"sidecar.server\0%s\0" % bytes(run)):
                found.append(int(entry.name))
    return found


class Process(subprocess.Popen):
    def __init__(self, words, log, **options):
        self._log = log
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            super().__init__(list(map(str, words)), text=True, **pipes, **options)

    @property
    def said_in_full(self):
        return self._log.read_text()

    @property
    def said(self):
        return without_forecast(self.said_in_full)

    def tell(self, order):
        self.stdin.write(order + "\n")
        self.stdin.flush()

    def answer(self):
        while (line := self.stdout.readline()).startswith("[Gloo]"):  # torch 2.9 greets there
            pass
        assert line, self.said
        return json.loads(line)

    def do(self, order):
        self.tell(order)
        return self.answer()

    def finish(self):
        """Lets a fake rank run off the end of its orders. Returns the exit status."""
        self.stdin.close()
        return self.wait(120)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        return self.wait(120)


class Rig:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self._short = Path(tempfile.mkdtemp(dir="/tmp"))  # a socket's path holds only 107 bytes
        self.address = f"ipc://{self._short}/socket"
        self.environment = {"TMPDIR": str(self._short)}  # for what killed processes leave
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.set(ring_mb=4, close_wait=60, rank_wait=120)
        self._processes, self._rings, self.key = [], [], None
        self.strays = []
        """Pids of processes that our processes started, and that the test must end."""

    def set(self, **settings):
        self.environment |= {f"GRAD_SIDECAR_{k.upper()}": str(v) for k, v in settings.items()}

    def use_tcp(self):
        self.address = f"tcp://127.0.0.1:{free_port()}"
        self.key = self.folder / "rig.key"
        assert CliRunner().invoke(main, ["keygen", str(self.key)]).exit_code == 0

    def start(self, *words, **environment):
        log = self.folder / f"process-{len(self._processes)}.log"
        environment = os.environ | self.environment | {k: str(v) for k, v in environment.items()}
        # Tests that were started in the background would pass on an ignored SIGINT.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            process = Process(words, log, cwd=self.folder, env=environment, start_new_session=True)
        finally:
            signal.signal(signal.SIGINT, before)
        self._processes.append(process)
        return process

    def sidecar(self, *words, **environment):
        """Runs a command to its end. Returns its status and all that it printed."""
        process = self.start(*SIDECAR, *words, **environment)
        output = process.communicate(timeout=280)[0] + process.said
        return process.returncode, output

    def serve(self, *options, within=()):
        options += ("--key", self.key) if self.key else ()
        process = self.start(
            *within, *SIDECAR, "serve", "--out", self.run, "--bind", self.address, *options
        )
        assert "listening at" in process.stdout.readline(), process.said
        return process

    def rank(self, rank=0, world_size=1, *, within=(), environment=None, **where):
        where = (
            {"job": "test"}
            | ({} if "out" in where else {"connect": self.address, "key": self.key})
            | where
        )
        process = self.start(
            *(*within, *FAKE_RANK, json.dumps(where, default=str)),
            **{"RANK": rank, "WORLD_SIZE": world_size, **(environment or {})},
        )
        process.answer()
        process.ring = Path(process.do("ring")["path"])
        self._rings.append(process.ring)
        return process

    def launch(self, *options, within=(), where=None):
        """`sidecar run` around one fake rank, which takes its orders through the launcher."""
        words = ("run", *(where or ("--out", self.run)), *options, "--", *FAKE_RANK, "{}")
        process = self.start(*within, *SIDECAR, *words)
        process.rank_pid = process.answer()
        process.ring = Path(process.do("ring")["path"])
        self._rings.append(process.ring)
        return process

    def private_mount(self, place, size):
        """A small tmpfs that only some see. Returns the prefix for a command to be among them."""
        mount = f"mount -t tmpfs -o size={size} tmpfs {place} && echo 0 && exec cat"
        if not shutil.which("unshare") or not shutil.which("nsenter"):
            pytest.skip("needs unshare and nsenter")
        holder = self.start("unshare", "--mount", "sh", "-c", mount)
        if not holder.stdout.readline():
            pytest.skip("cannot make a mount namespace")
        return ("nsenter", f"--target={holder.pid}", "--mount"), Path(f"/proc/{holder.pid}/root")

    def without_shared_memory(self):
        """A prefix for a rank whose ring the sidecar cannot see, as on another host."""
        return self.private_mount("/dev/shm", "256m")[0]

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for pipe in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):
                    pipe.close()
        for pid in (*self.strays, *private_sidecars(self.run)):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for ring in self._rings:
            ring.unlink(missing_ok=True)
        shutil.rmtree(self._short)


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as made:
        yield made
