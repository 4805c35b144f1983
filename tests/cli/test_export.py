import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.readers.commands import eventful_run, sidecar
from tests.readers.synthetic import EPOCH, Builder, Signal, decaying


@pytest.fixture
def run(tmp_path):
    return eventful_run(tmp_path / "run", ["rnn.l0", "head"])


def test_arrow_files_equal_the_parquet_tables(run, tmp_path):
    assert sidecar("export", run).exit_code == 0
    for table in ("stats", "aggregate", "tensors", "steps", "events"):
        path, stored = tmp_path / "run-arrow" / f"{table}.arrow", pq.read_table(run / table)
        exported = pa.ipc.open_file(path).read_all()
        assert exported.schema == stored.schema
        pd.testing.assert_frame_equal(exported.to_pandas(), stored.to_pandas())
        assert len(polars.read_ipc(path)) == len(stored) > 0


def test_arrow_takes_filters(run, tmp_path):
    out = tmp_path / "out"
    result = sidecar("export", run, "-o", out, "--table=stats", "--sites=rnn", "--signals=gates")
    assert result.stdout == f"Wrote {out / 'stats.arrow'} (720 rows)\n"
    rows = polars.read_ipc(out / "stats.arrow")
    assert (set(rows["site"]), set(rows["signal"])) == ({"rnn.l0"}, {"gate.f"})
    assert "It has rnn.l0, head" in sidecar("export", run, "--sites", "rnn,typo").stderr


def test_a_crashed_runs_journal_is_exported_too(tmp_path):
    builder = Builder(tmp_path / "run")
    builder.record(0, Signal("rnn", "h", decaying(0.9)))
    builder.crash()
    sidecar("export", tmp_path / "run")
    assert len(polars.read_ipc(tmp_path / "run-arrow" / "stats.arrow")) == 60


def test_tensorboard_reads_back_every_step(tmp_path):
    decays = np.linspace(0.5, 0.9, 150)  # more steps than a diagnosis fits
    with Builder(tmp_path / "run") as builder:
        for step, decay in enumerate(decays):
            builder.record(step, Signal("rnn", "h", decaying(decay)))
        builder.record(0, Signal("rnn", "h", decaying(0.9)), attempt=1)
    assert "tensorboard --logdir" in sidecar("export", builder.path, "--to", "tensorboard").stdout
    first, second = (
        EventAccumulator(str(tmp_path / "run-tensorboard" / f"attempt-{n}")).Reload() for n in "01"
    )
    scalars = first.Scalars("Net/rnn/decay")
    assert [(s.step, s.wall_time) for s in scalars] == [(n, EPOCH + n + 1) for n in range(150)]
    np.testing.assert_allclose([s.value for s in scalars], decays, rtol=1e-6)
    assert second.Scalars("Net/rnn/horizon")[0].value == 44
    assert second.Scalars("Net/rnn/norm")[0].value == pytest.approx(np.linalg.norm(decaying(0.9)))
    buckets = second.Histograms("Net/rnn/by_timestep")[0].histogram_value.bucket
    np.testing.assert_allclose(buckets, np.linalg.norm(decaying(0.9), axis=(1, 2)))


def test_without_tensorboard_the_extra_is_named(run, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "sidecar.readers._export.tensorboard", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "grad-sidecar[tensorboard]" in sidecar("export", run, "--to", "tensorboard").stderr
    assert list(tmp_path.iterdir()) == [run]


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(run, tmp_path):
    assert "is in the way" in sidecar("export", run, "-o", run).stderr
    assert "is in the way" in sidecar("export", run, "-o", run / "run.json").stderr
    max((run / "steps").iterdir()).write_bytes(b"ruined")
    assert "sidecar verify" in sidecar("export", run).stderr
    assert list(tmp_path.iterdir()) == [run]


def test_an_empty_folder_is_filled_and_not_replaced(run, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    sidecar("export", run, "-o", ".", "--table", "steps")
    assert os.listdir() == ["steps.arrow"]


def test_progress_shows_on_a_terminal_alone(run, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "sidecar", "export", run, "-o", tmp_path / "shown"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while chunk := terminal.read(4096):  # Linux ends a terminal with an error
                screen += chunk
    assert b"Writing " in screen and b"100%" in screen
    assert sidecar("export", run).stderr == ""
