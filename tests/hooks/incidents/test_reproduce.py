"""`incidents="save"` and `reproduce`."""

import random
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from sidecar.hooks import capture, reproduce, watch
from sidecar.hooks._incidents import snapshot
from sidecar.readers import open_run
from tests.hooks.incidents.runs import BAD, batch, watched
from tests.hooks.models import Tagger
from tests.hooks.oracle import Net


class Busy(nn.Module):
    """Three layers with dropout, buffers, Python's generator, and outputs that feed each other."""

    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.BatchNorm1d(2), nn.Linear(4, 1)
        self.rnn = nn.LSTM(2, 4, 3, dropout=0.3)

    def forward(self, x, *, lengths):
        x = self.norm(x.flatten(0, 1)).view_as(x) * random.uniform(1, 2)
        h = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0][-1]
        return {"score": self.fc(h), "h": h}


def busy_loss(model, x):
    output = model(x.transpose(0, 1).contiguous().transpose(0, 1), lengths=[7, 2, 5, 3, 7])
    return output["score"].square().mean() + output["h"].mean()


def parts():
    return Net(cell=nn.LSTMCell(2, 4), fc=nn.Linear(4, 1))


def parts_loss(net, x):
    state = None
    for row in x:
        state = net.cell(row, state)
    return net.fc(state[0]).square().mean()


def saved_spike(out, make, loss_of):
    """The file, and what `capture` gave at that step."""
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, out=out, incidents="save"), capture(model, signals="all") as grads:
        for step in range(BAD + 1):
            optimizer.zero_grad()
            (loss_of(model, batch(step)[0]) * (1e4 if step == BAD else 1)).backward()
            optimizer.step()
    [file] = open_run(out).incidents().file
    return out / file, grads


@pytest.mark.parametrize(("make", "loss_of"), [(Busy, busy_loss), (parts, parts_loss)])
def test_a_saved_step_gives_the_same_bits_and_leaves_the_model_alone(tmp_path, make, loss_of):
    file, expected = saved_spike(tmp_path, make, loss_of)
    model = make().eval()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()
    actual = reproduce(file, model, signals="all")
    assert set(actual) == set(expected) and len(actual) > 10
    for key in expected:
        assert torch.equal(actual[key], expected[key]), key
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert not model.training and all(each.grad is None for each in model.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert str(file) in open_run(tmp_path).diagnose().findings[0].text


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    out = tmp_path_factory.mktemp("saved")
    run, _, _ = watched(out, "gru", "input", {"incidents": "save"})
    return out / run.incidents().file[0]


def test_a_nan_step_is_reproduced_and_another_output_is_said(file):
    class Other(Tagger):
        def forward(self, x):
            return 2 * super().forward(x)

    assert reproduce(file, Tagger("gru"))["rnn.l0", "h"].isnan().any(2).sum(0).bool().sum() == 1
    with pytest.warns(match="output 0 of 'model' differs from the saved one"):
        reproduce(file, Other("gru"))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("lstm", r"its rnn.bias_hh_l0 is \[16\].* \[12\]"),
        ("cell", "lacks rnn.bias_hh_l0"),
    ],
)
def test_a_wrong_model_is_refused(file, kind, message):
    with pytest.raises(ValueError, match=message):
        reproduce(file, Tagger(kind))


def test_a_damaged_or_foreign_file_is_refused(file, tmp_path):
    data, other = file.read_bytes(), shutil.copy(file, tmp_path / "other")
    for contents, message in [
        (data[:-9], "damaged"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum does not match"),
        (b"", "damaged"),
        (safetensors.torch.save({"w": torch.ones(1)}), "not a saved incident"),
    ]:
        other.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            reproduce(other, Tagger("gru"))
    with pytest.raises(ValueError, match="is not a file"):
        reproduce(tmp_path, Tagger("gru"))


def test_past_the_limits_an_incident_is_still_located(tmp_path, monkeypatch):
    options, bad = {"incidents": "save"}, (3, 5, 7, 9)
    run, _, _ = watched(tmp_path / "many", "gru", "input", options, bad=bad)
    rows = run.incidents()
    assert rows.file.notna().tolist() == [True] * 3 + [False] and "already" in rows.reason[3]
    monkeypatch.setattr(snapshot, "MOST_BYTES", 100)
    run, _, _ = watched(tmp_path / "large", "gru", "input", options)
    [row] = run.incidents().itertuples()
    assert row.captured == "full" and "not saved: its data would take more" in row.reason
    assert not list((tmp_path / "large").glob("saved/*"))


def test_a_forward_pass_that_backward_never_reached_is_saved_too(tmp_path):
    run, _, _ = watched(tmp_path, "cell", "skip", {"incidents": "save"}, steps=16)
    with pytest.warns(match="had no backward pass"):
        grads = reproduce(tmp_path / run.incidents().file[0], Tagger("cell"))
    assert grads["rnn", "h"].isnan().any()
