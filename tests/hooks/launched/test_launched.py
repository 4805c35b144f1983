"""Models that `sidecar run` must find by itself."""

import json

import pytest

from sidecar.readers import open_run
from tests.hooks.processes import SCRIPTS, launched, python


def test_ncps_and_sb3_contrib_unmodified(tmp_path):
    pytest.importorskip("ncps")
    plain = python(SCRIPTS / "libraries.py").stdout
    done = launched(tmp_path, "--every 1 --signals all", SCRIPTS / "libraries.py")
    assert done.stdout == plain and "not captured" not in done.stderr
    run = open_run(tmp_path)
    assert set(run.steps().status) == {"stored"}
    stats = run.stats()
    assert set(stats.sequence) == {0}
    assert {model: set(rows.site) for model, rows in stats.groupby("model")} == {
        "CfC": {"rnn_cell"},
        "CfC_2": {"lstm", "rnn_cell"},
        "RecurrentActorCriticPolicy": {"lstm_actor.l0", "lstm_critic.l0"},
    }
    assert set(stats[stats.model.str.startswith("CfC")].length) == {11}
    lengths = [int(line.split()[1]) for line in plain.splitlines() if line.startswith("length")]
    for _, rows in stats[stats.site.str.startswith("lstm_")].groupby(["site", "signal"]):
        assert rows.groupby("step").length.max().tolist() == lengths


def test_models_that_are_loaded_copied_never_called_scripted_or_no_module_at_all(tmp_path):
    done = launched(tmp_path, "--every 2", SCRIPTS / "unusual.py")
    run = open_run(tmp_path)
    found = run.stats().groupby(["model", "site", "length"]).step.apply(set).to_dict()
    assert found == {
        ("Agent", "core.memory.l0", 5): {0, 2},
        ("Agent_2", "core.memory.l0", 5): {0, 2},
        ("model", "z", 7): {0, 2},
    }
    assert "Forgetful" not in set(run.steps().model)
    assert run.steps(model="model")["update"].tolist() == [0, 2]
    events = run.events()
    (hidden,) = map(json.loads, events[events.kind == "not_captured"].detail)
    assert hidden["model"] == "LSTMCell" and "TorchScript" in done.stderr


TRAIN = """
import sys, torch
torch.set_default_device([*sys.argv, "cpu"][1])
torch.manual_seed(0)
rnn = torch.nn.LSTM(2, 3)
rnn(torch.randn(4, 1, 2))[0].sum().backward()
print(rnn.weight_hh_l0.grad.abs().max().item())
"""


def test_clamp_from_the_command_line(tmp_path, device):
    done = launched(tmp_path, "--clamp model:gate.*=1e-6 --signals gates", "-c", TRAIN, device)
    assert 0 < float(done.stdout) < 4e-6 and open_run(tmp_path).stats().clipped.sum() > 0


@pytest.mark.parametrize(
    ("flags", "trains", "message"),
    [("--clamp rnn:c=1", False, "model.l0"), ("--signals gate.z", True, "gate.i")],
)
def test_a_flag_that_matches_nothing_is_an_error(tmp_path, flags, trains, message):
    done = launched(tmp_path, flags, "-c", TRAIN, check=False)
    assert done.returncode and bool(done.stdout) == trains and message in done.stderr
