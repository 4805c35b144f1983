"""A real training on each dashboard, against what the training loop itself would have logged."""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.readers.commands import HOSTILE, sidecar
from tests.readers.export import dashboards
from tests.readers.synthetic import Builder, Signal, decaying

TOOLS = ("tensorboard", "wandb", "mlflow")
UPDATES, PASSES, DECAY = 12, 3, 0.5


class Net(nn.Module):
    """Its ReLUs are always on, so each timestep back multiplies the gradient by `DECAY`."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(2, 2, nonlinearity="relu", bias=False)
        self.rnn.weight_ih_l0.data = torch.eye(2)
        self.rnn.weight_hh_l0.data = DECAY * torch.eye(2)

    def forward(self, x):
        return self.rnn(x)[0].square().mean()  # at every timestep, so only a check has a horizon


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A run with gradient accumulation and a NaN at its last step, and its loss by update."""
    torch.manual_seed(0)
    model, out, losses = Net(), tmp_path_factory.mktemp("runs") / "a", []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch(model, out=out, every=5, on_full="block"):
        for update in range(UPDATES):
            optimizer.zero_grad()
            for micro in range(PASSES):
                x = 1 + torch.rand(20, 4, 2)
                if (update, micro) == (UPDATES - 1, PASSES - 1):
                    x[7, 2] = torch.nan
                losses.append(model(x))
                losses[-1].backward()
            optimizer.step()
    return out, torch.stack(losses).detach().view(UPDATES, PASSES).mean(1).numpy()


def read(tool, run):
    folder = run.with_name(f"{run.name}-{tool}")
    if tool == "mlflow":
        return dashboards.mlflow(f"sqlite:///{folder}/mlflow.db", f"{run} Net")
    return getattr(dashboards, tool)(folder)


@pytest.fixture(scope="module", params=TOOLS)
def exported(request, training):
    """The middle of the run, then all of it, then all of it again. Each with what it printed."""
    tool, (run, _) = request.param, training
    stages = []
    for options in (["--steps", "7:19"], [], ["--follow"]):
        result = sidecar("export", run, "--to", tool, *options)
        assert result.exit_code == 0, result.stderr
        stages.append((result.stdout, read(tool, run)))
    return tool, stages


def xs(points):
    return [x for x, _ in points]


def test_steps_choose_the_updates_that_they_belong_to(exported):
    _, ((said, found), *_) = exported
    assert xs(found["Net/loss"]) == [2, 3, 4, 5, 6]
    assert "(5 updates)" in said and "Next: " in said


def test_the_loss_lines_up_with_the_optimizers_steps(exported, training):
    _, (_, (said, found), _) = exported
    assert xs(found["Net/loss"]) == xs(found["Net/grad_norm"]) == list(range(UPDATES))
    np.testing.assert_allclose([float(y) for _, y in found["Net/loss"]], training[1], rtol=1e-6)
    assert found["Net/step"] == [(x, PASSES * x + PASSES - 1) for x in range(UPDATES)]
    assert "(7 updates)" in said


def test_curves_and_horizons_are_at_their_updates(exported):
    tool, (_, (_, found), _) = exported
    checks = [step // PASSES for step in (0, 10, 20, 30)]
    assert found["Net/rnn.l0/horizon"] == [(x, 7) for x in checks]
    assert found["Net/rnn.l0/decay"] == [(x, pytest.approx(DECAY)) for x in checks]
    assert found["Net/rnn.l0/left/4"] == [(x, pytest.approx(DECAY**4)) for x in checks]
    if tool != "mlflow":  # which has no histograms
        curves = found["Net/rnn.l0/by_timestep"]
        assert xs(curves) == [step // PASSES for step in range(0, 35, 5)]
        assert np.linalg.norm(curves[0][1]) == pytest.approx(found["Net/rnn.l0/norm"][0][1])


def test_a_finding_is_at_the_update_of_its_step(exported):
    _, ((_, middle), (_, found), _) = exported
    tag = "Net/findings/nonfinite/rnn.l0"
    assert tag not in middle
    assert found[tag] == [(UPDATES - 1, 3)]
    assert found["Net/incidents/nonfinite"] == [(UPDATES - 1, 1)]
    ((_, text),) = found[f"{tag}/text"]
    assert text.startswith("fault: ") and "timestep 7" in text


def test_an_earlier_step_shows_nothing_of_a_later_nan(training):
    run = open_run(training[0])
    assert run.diagnose(step=30).first_nonfinite is None
    assert {finding.level for finding in run.diagnose(step=30).findings} == {"note"}
    assert run.diagnose(step=35).first_nonfinite.t == 7


def test_exporting_again_adds_nothing(exported):
    _, (_, (_, before), (said, after)) = exported
    assert said.startswith("Nothing new to export.")
    assert repr(before) == repr(after)


def test_mlflow_goes_where_its_variable_says_and_takes_any_name(training, tmp_path, monkeypatch):
    sidecar("export", training[0], "--to", "mlflow")
    shutil.copy(f"{training[0]}-mlflow/mlflow.db", tmp_path)  # a new store takes seconds to make
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    names = [*HOSTILE, "../up", "a$", "a%", "x" * 300]
    with Builder(tmp_path / "run") as builder:
        builder.record(0, *(Signal(name, "h", decaying(0.5)) for name in names))
    for said in ("Wrote the MLflow run", "Nothing new"):
        assert sidecar("export", builder.path, "--to", "mlflow").stdout.startswith(said)
    found = dashboards.mlflow(uri, f"{builder.path} Net")
    assert list(found.values()).count([(0, 7)]) == len(names)
    assert not (tmp_path / "run-mlflow").exists()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_missing_client_gets_a_command_that_installs_its_extra(training, tool, monkeypatch):
    dashboards.hide(tool, monkeypatch)
    result = sidecar("export", training[0], "--to", tool, "-o", "unmade")
    python, *words = shlex.split(re.search("Install them with: (.*)", result.stderr)[1])
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    # It names the clients themselves: this package may have come from a git URL.
    assert words[-len(wanted := project["optional-dependencies"][tool]) :] == wanted
    assert sys.executable in (python, *words) and "install" in words
    assert result.exit_code == 1 and not Path("unmade").exists()


def test_one_step_shows_its_own_curve_and_not_the_median_of_the_checks(tmp_path):
    model = Net()
    with watch(model, out=tmp_path, every=5):
        for step in range(26):
            nn.init.eye_(model.rnn.weight_hh_l0).data *= 0.5 if step < 20 else 0.25
            model(1 + torch.rand(20, 4, 2)).backward()
    run = open_run(tmp_path)
    shown = [run.diagnose(step=step).sites[0] for step in (None, 10, 20, 25)]
    assert [(site.step, site.horizon) for site in shown] == [(20, 7), (10, 7), (20, 4), (20, 4)]


def test_wandb_never_reuses_an_offline_id_and_counts_only_what_it_finished(tmp_path, monkeypatch):
    import wandb

    with Builder(tmp_path / "run") as builder:
        for step in range(6):
            builder.record(step, Signal("rnn", "h", decaying(0.5)))
    run, finish = open_run(builder.path), wandb.sdk.wandb_run.Run.finish
    folder = run.export(to="wandb", steps=slice(3)).folder

    def failing(self):
        finish(self)
        raise OSError("the upload failed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="upload failed"):
        patch.setattr(wandb.sdk.wandb_run.Run, "finish", failing)
        run.export(to="wandb")
    assert "(3 updates)" in str(run.export(to="wandb"))
    run.export(tmp_path / "anew", to="wandb", steps=slice(3))  # as after deleting it in W&B
    logs = [*folder.glob("wandb/offline-*/*.wandb"), *tmp_path.glob("anew/wandb/offline-*/*.wandb")]
    assert len({log.name for log in logs}) == 4
