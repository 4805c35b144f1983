"""What any dashboard is given, and when. TensorBoard stands for them all."""

import signal
import subprocess
import sys

import pytest

from sidecar.readers import open_run
from sidecar.readers._export.tensorboard import TensorBoard
from sidecar.terms.errors import UsageError
from tests.client.rig import wait_for
from tests.readers.commands import sidecar
from tests.readers.export import dashboards
from tests.readers.synthetic import Builder, Signal, decaying

SIGNAL = Signal("rnn", "h", decaying(0.5, length=10))


def train(builder, steps, passes=1, start=0, ranks=(0,), **keys):
    """The loss is the step's number, plus the rank's."""
    for step in steps:
        for rank in ranks:
            update, micro = divmod(step - start, passes)
            builder.record(step, SIGNAL, rank=rank, update=update, micro=micro, **keys)
            builder.metrics(step, float(step + rank), update, micro, rank, **keys)
    builder.flush()


def export(path, tag="Net/loss", **options):
    folder = open_run(path).export(to="tensorboard", **options).folder
    return dashboards.tensorboard(folder).get(tag) if any(folder.glob("*/")) else None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def test_an_update_waits_for_its_last_pass_and_its_slowest_rank(path):
    with Builder(path, world_size=2) as builder:
        train(builder, range(3), passes=2, ranks=(0, 1))
        train(builder, range(3, 6), passes=2, ranks=(0,))
        assert export(path) == [(0, 1.0)]
        train(builder, range(3, 6), passes=2, ranks=(1,))
        assert export(path) == [(0, 1.0), (1, 3.0)]
    assert export(path) == [(0, 1.0), (1, 3.0), (2, 5.0)]


def test_a_job_that_resumes_at_a_step_goes_on_from_there(path):
    with Builder(path) as builder:
        train(builder, range(100, 102), start=100)
    assert export(path) == [(100, 100), (101, 101)]


def test_a_run_without_metrics_whose_every_picks_first_passes_is_by_update(path):
    with Builder(path) as builder:
        for step in (0, 10, 20):
            builder.record(step, SIGNAL, update=step // 2)
    assert export(path, "Net/rnn/horizon") == [(0, 7), (5, 7), (10, 7)]


def test_the_axis_can_be_the_step_but_cannot_change(path):
    with Builder(path) as builder:
        train(builder, range(4), passes=2)
    assert export(path, axis="step") == [(step, step) for step in range(4)]
    with pytest.raises(UsageError, match="already exported there by step"):
        export(path, axis="update")


def test_models_and_attempts_each_have_their_own_axis(path):
    with Builder(path) as builder:
        train(builder, range(4), model="Critic")
        train(builder, range(2), model="Actor")
        train(builder, range(1), model="Actor", attempt=1)
    assert len(export(path, "Critic/loss")) == 4 and len(export(path, "Actor/loss")) == 2
    again = dashboards.tensorboard(path.with_name("run-tensorboard"), attempt=1)
    assert again["Actor/loss"] == [(0, 0)]


def test_a_finding_that_is_gone_is_taken_back(path):
    builder = Builder(path)
    train(builder, range(2))
    builder.crash()
    assert export(path, "Net/findings/crashed") == [(1, 2)]
    with Builder(path) as builder:
        train(builder, range(2, 4))
    assert export(path, "Net/findings/crashed") == [(1, 2), (3, 0)]


def test_an_export_that_was_cut_short_is_taken_up_with_no_doubles(path, monkeypatch):
    with Builder(path) as builder:
        train(builder, range(6))
    export(path, steps=slice(3))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", lambda descriptor: open("/"))  # noqa: SIM115
        export(path)
    assert export(path) == [(step, step) for step in range(6)]


def test_ctrl_c_waits_until_what_was_sent_is_noted(path, monkeypatch):
    with Builder(path) as builder:
        train(builder, range(3))
    write = TensorBoard.write

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return write(*arguments)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(TensorBoard, "write", interrupted)
            export(path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert str(open_run(path).export(to="tensorboard")).startswith("Nothing new")


def test_follow_feeds_a_live_run_through_a_restart_and_ends_with_it(path):
    folder = path.with_name("run-tensorboard")

    def shown():
        return dashboards.tensorboard(folder).get("Net/loss") if any(folder.glob("*/*")) else None

    builder = Builder(path)
    train(builder, range(3))
    command = [sys.executable, "-m", "sidecar", "export", path, "--to", "tensorboard", "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: shown() == [(0, 0), (1, 1)])
            assert "another export is" in sidecar("export", path, "--to", "tensorboard").stderr
            builder.crash()
            with Builder(path) as builder:
                train(builder, range(3, 6))
            assert "(6 updates)" in process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0 and shown() == [(step, step) for step in range(6)]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--to", "tensorboard", "--steps", "50:"], 1, "has none of the chosen steps"),
        (["--to", "tensorboard", "--model", "Gan"], 1, "no model 'Gan'. It has Net"),
        (["--to", "tensorboard", "-o", "{run}"], 1, "is in the way"),
        (["--to", "tensorboard", "-o", "{run}/run.json"], 1, "is in the way"),
        (["--to", "wandb", "--sites", "rnn"], 2, "are for --to arrow"),
        (["--follow"], 2, "need --to tensorboard, wandb or mlflow"),
        (["--steps", "5"], 2, "Write 100:200"),
        (["--steps", "5:5"], 2, "has no step"),
        (["--table", "typo"], 2, "'stats', 'aggregate'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(path, options, status, message):
    with Builder(path) as builder:
        train(builder, range(2))
    result = sidecar("export", path, *(word.format(run=path) for word in options))
    assert result.exit_code == status and message in result.stderr
    assert list(path.parent.iterdir()) == [path]


def test_the_folder_of_another_runs_export_is_refused(path, tmp_path):
    for each in (path, tmp_path / "other"):
        with Builder(each) as builder:
            train(builder, range(2))
    export(path)
    with pytest.raises(UsageError, match="export of another run"):
        export(tmp_path / "other", output=tmp_path / "run-tensorboard")


def test_arrow_takes_steps(path):
    with Builder(path) as builder:
        train(builder, range(9))
    assert "(3 rows)" in sidecar("export", path, "--table", "metrics", "--steps", "2:5").stdout


@pytest.mark.parametrize("told_by", ["the optimizer", "start_step"])
def test_a_resumed_job_is_one_run(path, told_by):
    with Builder(path) as builder:
        train(builder, range(6))
        for step in range(4, 8):
            own = (step - 4, step) if told_by == "the optimizer" else (step, step - 4)
            builder.record(own[0], SIGNAL, update=own[1], attempt=1)
            builder.metrics(own[0], 100.0 + step, own[1], attempt=1)
    assert export(path) == [(x, x + 100 * (x >= 4)) for x in range(8)]
    assert [each.name for each in path.with_name("run-tensorboard").glob("*/")] == ["attempt-0"]
    assert str(open_run(path).export(to="tensorboard")).startswith("Nothing new")
