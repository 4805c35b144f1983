"""Diagnoses of real training, recorded by the real hooks and sidecar."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.readers import open_run
from tests.hooks.processes import launched
from tests.readers.commands import sidecar

GAINS = {"below": (0.9, "vanishing"), "at": (1.0, "stable"), "above": (1.1, "exploding")}
LENGTH, BATCH, HIDDEN = 100, 16, 8
LENGTHS = torch.linspace(10, 100, BATCH).long().roll(5)


class Linearish(nn.Module):
    """Tanh RNNs whose state stays so near 0 that each step back multiplies the gradient by gain."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        for name, (gain, _) in GAINS.items():
            rnn = (
                nn.RNNCell(3, HIDDEN, bias=False)
                if loss == "loop"
                else nn.RNN(3, HIDDEN, bias=False, bidirectional=True)
            )
            for kind, weight in rnn.named_parameters():
                if kind.startswith("weight_hh"):
                    nn.init.orthogonal_(weight, gain)
            self.add_module(name, rnn)

    def forward(self, x):
        return sum(self.loss_of(rnn, x) for rnn in self.children())

    def loss_of(self, rnn, x):
        if self.loss == "last":
            return (rnn(x)[1] * torch.randn(2, BATCH, HIDDEN)).sum()
        if self.loss == "packed":
            packed = pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
            output = pad_packed_sequence(rnn(packed)[0])[0]
        elif self.loss == "loop":
            states = [None]
            for step in x:
                states.append(rnn(step, states[-1]))
            output = torch.stack(states[1:])
        else:
            output = rnn(x)[0]
        if self.loss in ("masked", "loop"):
            output = output * (torch.arange(LENGTH)[:, None] < LENGTHS)[..., None]
        return (output * torch.randn_like(output)).sum()


@pytest.fixture(scope="module")
def linearish(tmp_path_factory):
    """The sites of `Linearish` under each loss, by what could give their curves."""
    out = tmp_path_factory.mktemp("linearish")

    def record(loss, signals, health=False):
        torch.manual_seed(0)
        model, name = Linearish(loss), f"{loss} {signals} {health}"
        with watch(model, out=out, name=name, signals=signals, on_full="block", health=health):
            model(1e-7 * torch.randn(LENGTH, BATCH, 3)).backward()
        return name

    losses = ["every", "packed", "loop"]
    with watch(nn.GRU(1, 1), out=out):  # keeps the sidecar alive
        names = {
            "reach": [
                record("last", "state"),
                *(record(x, "state,reach") for x in [*losses, "masked"]),
            ],
            "health check": [record(loss, "state", health=True) for loss in losses],
            "neither": [record(loss, "state") for loss in losses],
        }
    found = open_run(out).diagnose().sites
    return {way: [site for site in found if site.model in names[way]] for way in names}


@pytest.mark.parametrize(("way", "count"), [("reach", 27), ("health check", 15)])
def test_an_orthogonal_rnn_decays_by_its_gain_in_both_directions(linearish, way, count):
    assert len(linearish[way]) == count
    for site in linearish[way]:
        gain, verdict = GAINS[site.site.partition(".")[0]]
        assert (site.decay, site.verdict) == (pytest.approx(gain, rel=0.01), verdict), site


def test_without_reach_a_loss_at_every_step_is_never_called_healthy(linearish):
    assert len(linearish["neither"]) == 15
    for site in linearish["neither"]:
        assert site.verdict == "unknown" and "--signals state,reach" in site.reason


class Adder(nn.Module):
    def __init__(self, forget_bias):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 128), nn.Linear(128, 1)
        with torch.no_grad():
            self.rnn.bias_ih_l0[128:256], self.rnn.bias_hh_l0[128:256] = forget_bias, 0

    def forward(self, x):
        return self.head(self.rnn(x)[0][-1])[:, 0]


def test_a_forget_bias_of_three_remembers_the_adding_problem_and_zero_does_not(tmp_path):
    torch.manual_seed(0)
    values, marks = torch.rand(200, 32), torch.zeros(200, 32)
    for half in (0, 100):
        marks[half + torch.randint(100, (32,)), range(32)] = 1
    model = nn.ModuleDict({"three": Adder(3), "zero": Adder(0)})
    with watch(model, out=tmp_path, on_full="block"):
        x, target = torch.stack([values, marks], -1), (values * marks).sum(0)
        sum(nn.functional.mse_loss(adder(x), target) for adder in model.values()).backward()
    horizons = {site.site: site.horizon for site in open_run(tmp_path).diagnose().sites}
    assert horizons["three.rnn.l0"] > 100 and horizons["zero.rnn.l0"] < 15


def test_a_nan_input_and_an_overflow_on_one_of_two_ranks_are_located_exactly(tmp_path):
    launched(tmp_path, "--every 1", Path(__file__).with_name("faulty_training.py"), ranks=2)
    expected = {
        "Poisoned": {"step": 2, "site": "rnn.l0", "t": 17, "sample": 3, "phase": "forward"},
        # 2**100 enters at t = 39, and 14 factors of 4 later it is past float32's 2**128.
        "Explosive": {"step": 3, "site": "rnn.l0", "t": 25, "sample": 5, "phase": "backward"},
    }
    for model, origin in expected.items():
        found = json.loads(sidecar("inspect", tmp_path, "--json", "--model", model).stdout)
        origin |= {"rank": 1, "ranks": [1], "exact": True}
        assert {key: found["first_nonfinite"][key] for key in origin} == origin
    assert open_run(tmp_path).diagnose().first_nonfinite.model == "Poisoned"


def test_a_real_scalers_overflows_are_no_fault(tmp_path):
    torch.manual_seed(0)
    model = nn.GRU(3, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-10)
    with watch(model, out=tmp_path, every=1, on_full="block"):
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(16 * model(torch.randn(30, 4, 3))[1].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    diagnosis = open_run(tmp_path).diagnose()
    assert scaler.get_scale() == 2.0**117  # it overflowed exactly once
    assert (diagnosis.first_nonfinite, diagnosis.overflows) == (None, 1)
    assert diagnosis.sites[0].verdict == "vanishing"


def test_stored_tensors_and_the_share_clipped_agree_with_capture(tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4, bidirectional=True)})
    x = pack_padded_sequence(torch.randn(6, 3, 3), [2, 6, 4], enforce_sorted=False)
    with steer(model, clamp("rnn", "c", 0.5)):
        with capture(model, signals="all") as grads:
            model["rnn"](x)[0].data.sum().backward()
        with watch(model, out=tmp_path, signals="all", tensors=True, on_full="block"):
            model["rnn"](x)[0].data.sum().backward()
    run = open_run(tmp_path)
    assert len(grads.keys()) > 20
    for site, signal in grads.keys():  # noqa: SIM118
        found = run.tensor(site, signal, step=0)
        np.testing.assert_allclose(found, grads[site, signal], atol=1e-6, err_msg=signal)
        np.testing.assert_array_equal(run.mask(site, step=0), grads.mask(site))
    at_bound = (grads["rnn.l0", "c"].abs() == 0.5).sum().item()
    shares = {(item.site, item.signal): item.share for item in run.diagnose().clipped}
    assert at_bound and shares["rnn.l0", "c"] == pytest.approx(at_bound / (12 * 4))


def test_a_long_memory_with_mixed_lengths_has_the_decay_of_its_samples(tmp_path):
    torch.manual_seed(0)
    model, lengths = nn.LSTM(3, 32), torch.randint(5, 151, (16,))
    model.bias_ih_l0.data[32:64] = 5
    x = pack_padded_sequence(torch.randn(150, 16, 3), lengths, enforce_sorted=False)
    with watch(model, out=tmp_path, signals="reach", tensors=True, on_full="block"):
        output = model(x)[0].data
        (output * torch.randn_like(output)).sum().backward()
    run = open_run(tmp_path)
    squares = sum(np.square(run.tensor("model.l0", f"reach.{s}", step=0)).sum(2) for s in "hc")
    present = run.mask("model.l0", "reach.h", step=0)
    shares = np.sqrt(squares.sum(1) / (present * squares[0]).sum(1))
    slope, _ = np.polyfit(range(len(shares)), np.log(shares), 1, w=np.sqrt(present.sum(1)))
    (site,) = run.diagnose().sites
    assert (site.verdict, site.decay) == ("stable", pytest.approx(np.exp(slope), rel=0.005))


def test_a_nan_at_the_first_step_is_exact_whatever_that_steps_number(tmp_path):
    model = nn.GRU(3, 4)
    with watch(model, out=tmp_path, every=1, start_step=100, on_full="block"):
        model(torch.full((5, 2, 3), torch.nan))[0].sum().backward()
    diagnosis = open_run(tmp_path).diagnose()
    assert (diagnosis.first_nonfinite.step, diagnosis.first_nonfinite.exact) == (100, True)
    assert "exploding" not in [finding.code for finding in diagnosis.findings]


def test_clipping_is_advised_only_to_a_script_that_does_not_clip(tmp_path):
    with watch(nn.GRU(1, 1), out=tmp_path):  # keeps the sidecar alive
        for name in ("clips", "does not"):
            torch.manual_seed(0)
            model = nn.GRU(3, 8)
            optimizer = torch.optim.SGD(model.parameters(), 1e-6)
            with watch(model, out=tmp_path, name=name, on_full="block"):
                for step in range(25):
                    optimizer.zero_grad(set_to_none=False)
                    (model(torch.rand(9, 4, 3))[0].sum() * (1000 if step == 22 else 1)).backward()
                    if name == "clips":
                        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
                    optimizer.step()
    run = open_run(tmp_path)
    for name, advises in (("clips", False), ("does not", True)):
        (spike,) = [each for each in run.diagnose(model=name).findings if each.code == "spike"]
        usual = run.metrics(model=name).grad_norm.median()
        assert spike.evidence["clip_norm"] == pytest.approx(usual, rel=0.1)
        assert ("clip_grad_norm_" in spike.fix) == advises
