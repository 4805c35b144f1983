"""At the defaults, a NaN or a spike is stored and placed, whatever step it comes at."""

import gc
import math

import pandas as pd
import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.incidents.runs import (
    BAD,
    SAMPLE,
    T,
    batch,
    details,
    loss_of,
    place,
    train,
    watched,
)
from tests.hooks.models import KINDS, Tagger
from tests.hooks.oracle import Net


@pytest.mark.parametrize("kind", KINDS)
def test_a_spike_is_stored_as_a_chosen_step_is_and_placed_where_it_enters(tmp_path, capfd, kind):
    run, _, log = watched(tmp_path / "a", kind, "spike", steps=16)
    assert capfd.readouterr().err.count(f"step {BAD}: a spike") == 1
    assert run.steps().step.tolist() == [0, 10, BAD]
    [incident] = run.incidents().itertuples()
    assert (incident.step, incident.kind, incident.captured) == (BAD, "spike", "full")
    metrics = run.metrics()
    assert metrics.step.tolist() == list(range(16))
    assert metrics["update"].tolist() == [*range(BAD + 1), BAD, BAD + 1]  # the script skips one
    assert metrics.loss.tolist() == [loss for loss, _ in log]
    assert metrics.grad_norm.tolist() == pytest.approx([norm for _, norm in log], rel=1e-5)

    [spike] = run.diagnose().spikes
    assert place(spike) == (BAD, 0, SAMPLE, T, "loss") and spike.factor == incident.factor > 1e3
    assert spike.site == ("rnn.l1" if kind in ("lstm", "gru") else "rnn")
    chosen, _, _ = watched(tmp_path / "b", kind, "spike", {"every": BAD}, steps=16)
    ours, theirs = (each.stats(steps=BAD).drop(columns="entering") for each in (run, chosen))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "fault", "training"),
    [
        ("lstm", "input", {}),
        ("cell", "input", {"reentrant": True}),
        ("custom", "input", {"reentrant": False}),
        ("gru", "target", {"autocast": True}),
        ("lstm", "target", {"reentrant": True}),
        ("cell", "target", {}),
        ("lstm", "skip", {}),
        ("cell", "skip", {"steps": 18}),
        ("custom", "skip", {"steps": 18}),
    ],
)
def test_a_nan_is_placed(tmp_path, capfd, kind, fault, training):
    run, model, _ = watched(tmp_path, kind, fault, **training)
    assert capfd.readouterr().err.count(f"step {BAD}: NaN or infinity") == 1
    assert run.incidents()[["step", "kind", "captured"]].values.tolist() == [
        [BAD, "nonfinite", "full"]
    ]
    diagnosis = run.diagnose()
    first = diagnosis.first_nonfinite
    assert place(first) == (BAD, 0, SAMPLE, T, "loss" if fault == "target" else "input")
    assert first.exact and first.backward_ran == (fault != "skip")
    assert first.element["index"][:2] == [T, SAMPLE]
    if fault != "target":
        assert first.site == model.site
    assert [each.code for each in diagnosis.findings if each.level == "fault"] == ["nonfinite"]


def test_a_skipped_batch_whose_step_is_chosen_keeps_its_place(tmp_path):
    run, _, _ = watched(tmp_path, "gru", "skip", bad=(10,))
    [incident] = run.incidents().itertuples()
    assert incident.captured == "boundary" and "later forward pass" in incident.reason
    assert not run.stats(steps=10).forward_nonfinite.any()
    first = run.diagnose().first_nonfinite
    assert place(first) == (10, 0, SAMPLE, T, "input") and first.site == "rnn.l0"


def test_under_accumulation_only_the_bad_micro_batch_is_an_incident(tmp_path):
    run, _, log = watched(tmp_path, "gru", "target", steps=20, micro=4)
    assert run.incidents().step.tolist() == [BAD]
    diagnosis = run.diagnose()
    assert (diagnosis.first_nonfinite.update, diagnosis.first_nonfinite.micro) == (3, 1)
    assert "step 13 (update 3, micro-batch 1)" in diagnosis.findings[0].text
    norms = pytest.approx([norm for _, norm in log], rel=1e-5, nan_ok=True)
    assert run.metrics().grad_norm.tolist() == norms


class Faulty(Tagger):
    fault = None

    def forward(self, x):
        output = super().forward(x)
        if self.fault == "forward":
            return output / 0 * 0
        return output + (output * 0).sqrt() if self.fault == "backward" else output


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_nan_from_the_models_own_maths(tmp_path, fault):
    model = Faulty("gru")
    with watch(model, out=tmp_path):
        for step in range(4):
            model.fault = fault if step == 3 else None
            loss_of(model, *batch(step)).backward()
    first = open_run(tmp_path).diagnose().first_nonfinite
    assert (first.step, first.source) == (3, fault)


def test_a_model_whose_parts_are_called_one_by_one(tmp_path):
    net = Net(cell=nn.GRUCell(2, 4), fc=nn.Linear(4, 1))
    with watch(net, out=tmp_path):
        for step in range(4):
            h = None
            for x in batch(step, "input" if step == 3 else None)[0]:
                h = net.cell(x, h)
            net.fc(h).sum().backward()
    first = open_run(tmp_path).diagnose().first_nonfinite
    assert place(first) == (3, 0, SAMPLE, T, "input")
    assert (first.element["module"], first.element["call"]) == ("cell", T)


def test_a_run_that_stays_nan_is_bounded_and_counted(tmp_path, capfd):
    run, _, _ = watched(tmp_path, "gru", "input", {"every": 1000}, steps=120, bad=range(3, 120))
    assert run.incidents().step.tolist() == [3, 4, 5] and len(run.metrics()) == 120
    assert capfd.readouterr().err.count("NaN") == 1
    counts = [each["count"] for each in details(run, "incidents_omitted")]
    assert counts[-1] == 114 and len(counts) < 10
    assert "114 more non-finite steps" in run.diagnose().findings[0].text


def test_a_script_that_skips_every_batch_from_some_step_on(tmp_path):
    run, _, _ = watched(tmp_path, "gru", "skip", steps=33, bad=range(3, 33))
    assert run.incidents().step.tolist() == [3]
    assert details(run, "incidents_omitted")[-1]["count"] == 29


def test_a_scalers_overflows_are_routine_but_a_nan_loss_is_not(tmp_path):
    model, scaler = Tagger("gru"), torch.amp.GradScaler("cpu", init_scale=2.0**120)
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-6), []
    with watch(model, out=tmp_path):
        for step in range(BAD + 1):
            loss = loss_of(model, *batch(step, "target" if step == BAD else None))
            loss = loss + 1e4 * (loss - loss.detach())  # the same value, and a steep gradient
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    run = open_run(tmp_path)
    assert not math.isfinite(run.metrics().grad_norm[1])
    assert run.metrics().loss[BAD - 1] == pytest.approx(losses[BAD - 1])
    assert run.incidents().step.tolist() == [BAD]
    assert place(run.diagnose().first_nonfinite) == (BAD, 0, SAMPLE, T, "loss")


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_beyond_float32s_squares_is_right(tmp_path, size):
    model = Tagger("gru")
    with watch(model, out=tmp_path):
        (size * loss_of(model, *batch(0))).backward()
    true = torch.cat([each.grad.double().flatten() for each in model.parameters()]).norm().item()
    run = open_run(tmp_path)
    assert run.metrics().grad_norm[0] == pytest.approx(true, rel=1e-6, abs=0)
    assert run.incidents().empty


def test_off_keeps_the_metrics_and_only_the_chosen_steps(tmp_path):
    run, _, _ = watched(tmp_path, "gru", "input", {"incidents": "off"})
    assert run.incidents().empty and run.steps().step.tolist() == [0, 10]
    assert math.isnan(run.metrics().loss[BAD])


def test_passes_that_are_chained_by_hand_are_named_and_are_no_spikes(tmp_path):
    cell = nn.GRUCell(2, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    with watch(cell, out=tmp_path, every=1):
        for _ in range(4):
            links, h = [], torch.zeros(3, 4)
            for x in torch.randn(20, 3, 2):
                start = h.detach().requires_grad_()
                links.append((start, h := cell(x, start)))
            optimizer.zero_grad()
            h.square().mean().backward()
            for t in range(19, 0, -1):
                links[t - 1][1].backward(links[t][0].grad)
            optimizer.step()
    run = open_run(tmp_path)
    diagnosis = run.diagnose()
    assert run.incidents().empty and not diagnosis.spikes
    assert run.metrics().loss.notna().tolist() == [True, *[False] * 19] * 4
    assert "chained_passes" in [each.code for each in diagnosis.findings]


def test_nothing_is_held_between_steps(tmp_path):
    def tensors():
        gc.collect()  # of what earlier tests left
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model = Tagger("cell")
    with watch(model, out=tmp_path, incidents="save", health=False):
        train(model, None, steps=23)
        before = tensors()
        train(model, None, steps=40)
        assert tensors() <= before
