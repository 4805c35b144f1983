"""`watch` with a real sidecar: what is stored, and which steps."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.hooks._recording import statistics
from sidecar.readers import open_run
from tests.hooks.models import KINDS, Tagger
from tests.hooks.oracle import Case, Net, no_waiting
from tests.hooks.processes import python

X = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def steps(out, *columns, **filters):
    table = open_run(out).steps(**filters)
    return [tuple(row) for row in table[list(columns or ("step", "status"))].itertuples(False)]


def stored(*numbers):
    return [(number, "stored") for number in numbers]


def events(out, kind):
    table = open_run(out).events()
    return [json.loads(detail) for detail in table[table.kind == kind].detail]


def test_what_is_stored_is_what_capture_gives(out, device):
    case = Case("LSTM", 2, both=True, layout="unsorted", loss="everything").make(device=device)
    rules = steer(case.net, clamp("rnn.l0", "c", 0.1))
    with rules, watch(case.net, out=out, signals="all", tensors=True, every=1):
        case.fused_loss().backward()
        with capture(case.net, signals="all") as grads:
            loss = case.fused_loss()
            with no_waiting(device):
                loss.backward()
    run = open_run(out)
    stats = run.stats(steps=1).groupby(["site", "signal"])
    assert set(stats.groups) == set(grads)
    for (site, signal), rows in stats:
        values, mask = grads[site, signal].cpu(), grads.mask(site, signal=signal).cpu()
        rows = rows.sort_values("t")
        np.testing.assert_allclose(run.tensor(site, signal, step=1, rank=0), values, atol=1e-14)
        np.testing.assert_allclose(rows.l2, values.flatten(1).norm(dim=1), rtol=1e-12)
        assert rows.samples.tolist() == mask.sum(1).tolist()
        bitten = (values.abs() == 0.1).flatten(1).sum(1)
        assert rows.clipped.tolist() == bitten.tolist()
    assert run.stats(site="rnn.l0", signal="c").clipped.sum() > 0
    assert np.array_equal(run.mask("rnn.l0", step=1, rank=0), grads.mask("rnn.l0").cpu())


def test_twenty_steps_end_in_identical_weights(out):
    def train(models):
        torch.manual_seed(5)
        optimizer = torch.optim.Adam(models.parameters(), 0.01)
        for _ in range(20):
            optimizer.zero_grad()
            sum(model(torch.randn(6, 3, 2)).square().mean() for model in models).backward()
            optimizer.step()
        return [*models.parameters(), torch.get_rng_state()]

    models = nn.ModuleList(map(Tagger, KINDS))
    expected = train(copy.deepcopy(models))
    with watch(models, out=out, signals="all", every=3):
        assert all(map(torch.equal, train(models), expected))
    assert steps(out) == stored(*range(0, 20, 3))
    sites = {"0.rnn.l0", "0.rnn.l1", "1.rnn.l0", "1.rnn.l1", "2.rnn", "3.rnn"}
    assert set(open_run(out).stats().site) == sites


def test_the_norm_is_right_for_tiny_and_huge_gradients(out):
    model = Tagger("gru")
    with watch(model, out=out, every=1):
        for size in (1, 1e-30, 1e30):
            (model(X).sum() * size).backward()
    norms = open_run(out).stats(site="rnn.l0").groupby("step").l2.apply(np.array)
    np.testing.assert_allclose([norms[1] * 1e30, norms[2] / 1e30], [norms[0]] * 2, rtol=1e-5)


def test_accumulation_evaluation_and_a_later_start(out):
    model = Tagger()
    optimizer, other = torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD([X.clone()], 0.1)
    with watch(model, out=out, every=2, start_step=101):
        for _ in range(3):
            for _ in range(3):
                model(X).sum().backward()
                other.step()
                with torch.no_grad():
                    model(X)
                torch.autograd.grad(model(x := X.clone().requires_grad_()).sum(), x)
            optimizer.step()
    expected = [(102, 101, 1), (104, 102, 0), (106, 102, 2), (108, 103, 1)]
    assert steps(out, "step", "update", "micro") == expected


def test_a_scaler_marks_its_overflows_and_skipped_updates_count(out, device):
    model, x = Tagger("gru").to(device), X.to(device)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**120, backoff_factor=2.0**-100)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with watch(model, out=out, every=1):
        for factor in (1e6, 1e6, 1):
            optimizer.zero_grad()
            loss = model(x).sum() * factor
            (scaler.scale(loss) if factor > 1 else loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert steps(out, "update", "overflow") == [(0, True), (1, False), (2, False)]
    scales = [scale for (scale,) in steps(out, "loss_scale")]
    assert scales[:2] == [2.0**120, 2.0**20] and math.isnan(scales[2])
    norms = open_run(out).stats().groupby("step").l2.apply(np.array)
    np.testing.assert_allclose(norms[1], norms[2] * 1e6, rtol=1e-4)


def test_lbfgs_and_truncated_backpropagation(out):
    model, passes = Tagger("cell"), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    with watch(model, out=out, every=1):
        state = model.start(X)
        for update, part in enumerate(X.split([4, 2])):

            def closure(part=part, state=state, update=update):
                optimizer.zero_grad()
                passes.append((update, len(part)))
                loss = model.segment(part, *state)[0].sum()
                loss.backward()
                return loss

            optimizer.step(closure)
            state = [s.detach() for s in model.segment(part, *state)[1:]]
    lengths = open_run(out).stats().groupby("step").length.max()
    assert list(zip(open_run(out).steps()["update"], lengths, strict=True)) == passes
    assert len(passes) > 2


@pytest.mark.parametrize("kind", ["lstm", "custom"])
def test_a_step_whose_forward_ran_early_is_dropped_and_the_next_forward_recorded(out, kind):
    model = Tagger(kind)
    with watch(model, out=out, every=2):
        model(X).sum().backward()
        loss = model(X).sum()
        for _ in range(3):
            loss.backward(retain_graph=True)
        for _ in range(3):
            model(X).sum().backward()
    assert steps(out) == [(0, "stored"), (2, "dropped"), *stored(4, 6)]
    assert "before it was due" in steps(out, "reason")[1][0]


def test_the_next_forward_is_recorded_even_if_it_was_not_chosen(out):
    model = Tagger()
    loss = model(X).sum()
    with watch(model, out=out):
        loss.backward()
        for _ in range(3):
            model(X).sum().backward()
    assert steps(out) == [(0, "dropped"), (1, "stored")]


def test_two_models_that_take_turns_count_their_own_steps(out):
    pair = Tagger("gru"), Tagger("cell")
    with watch(pair[0], out=out, every=2), watch(pair[1], out=out, every=2):
        for turn in range(8):
            pair[turn % 2](X).sum().backward()
    assert steps(out, model="Tagger") == steps(out, model="Tagger_2") == stored(0, 2)


@pytest.mark.parametrize("kind", ["gru", "custom"])
def test_a_frozen_model_counts_the_passes_that_reach_it(out, kind):
    model = Tagger(kind).requires_grad_(False)
    with watch(model, out=out, every=2):
        for _ in range(3):
            model(X.clone().requires_grad_()).sum().backward()
            torch.ones(1, requires_grad=True).sum().backward()
        model.requires_grad_(True)
        for _ in range(2):
            model(X).sum().backward()
    assert steps(out) == stored(0, 2, 4)


def test_a_forward_nan_is_told_from_the_gradient_that_it_poisons(out):
    models, x = nn.ModuleList(map(Tagger, KINDS)), X.clone()
    x[4, 1, 0] = math.nan
    with watch(models, out=out, every=1):
        for data in (x, X, x):
            sum(model(data).sum() for model in models).backward()
    stats = open_run(out).stats()
    assert stats.forward_nonfinite.notna().all()
    bad = stats[stats.forward_nonfinite > 0]
    assert set(bad.step) == {0, 2} and set(bad.t) == {4, 5} and set(bad.forward_sample) == {1}
    assert set(bad.site) == set(stats.site)


def test_entering_says_where_the_loss_comes_in(out):
    models = nn.ModuleList(map(Tagger, KINDS))
    models.append(Net(rnn=nn.GRU(2, 4, 2)))

    def stepped(state=None):
        return torch.stack([(state := models[4].rnn(x[None], state)[1])[-1] for x in X])

    with watch(models, out=out, every=1):
        for chosen in (np.s_[-1], np.s_[:], np.s_[2:4, :2]):
            outputs = [*(model(X) for model in models[:4]), stepped()]
            sum(output[chosen].sum() for output in outputs).backward()
    expected = [[0, 0, 0, 0, 0, 3], [3] * 6, [0, 0, 2, 2, 0, 0]]
    for (step, site, _), rows in open_run(out).stats().groupby(["step", "site", "signal"]):
        assert rows.sort_values("t").entering.tolist() == expected[step], site


def test_a_tensor_that_starts_being_changed_in_place_costs_one_step(out):
    net = Net(rnn=nn.GRU(2, 3))
    with watch(net, out=out, every=1):
        for step in range(4):
            output = net.rnn(X)[0]
            (output.mul_(1) if step > 1 else output).sum().backward()
    assert steps(out) == [*stored(0, 1), (2, "dropped"), (3, "stored")]
    norms = open_run(out).stats().groupby("step").l2.apply(list)
    assert norms[3] == norms[1] == norms[0]


def test_a_failure_of_ours_warns_once_and_becomes_an_event(out, monkeypatch):
    model = Tagger()
    with watch(model, out=out, every=1), pytest.warns(match="Training goes on") as warned:
        with monkeypatch.context() as patch:
            patch.setattr(statistics, "summarize", lambda *_: 1 / 0)
            for _ in range(2):
                model(X).sum().backward()
        model(X).sum().backward()
    assert len(warned) == 1 and steps(out) == [(0, "dropped"), (1, "dropped"), (2, "stored")]
    assert "ZeroDivisionError" in events(out, "capture_error")[0]["error"]


def test_what_is_hidden_is_an_event_and_its_steps_are_dropped(out):
    net = Net(rnn=torch.jit.script(nn.GRUCell(2, 3)))
    with pytest.warns(match="TorchScript"), watch(net, out=out, every=2):
        for _ in range(3):
            net.rnn(X[0]).sum().backward()
    assert steps(out) == [(0, "dropped"), (2, "dropped")]
    assert [event["site"] for event in events(out, "not_captured")] == ["rnn"]


def test_a_bare_tensor(out):
    w = torch.ones(2, requires_grad=True)
    with watch({"w": w}, out=out, every=1, tensors=True):
        (w * 2 * w * w).sum().backward()
    assert open_run(out).tensor("w", "param", step=0).tolist() == [[2, 2]] * 3


def test_an_optimizer_that_steps_during_backward(out):
    def step(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)  # leaves the version as it was

    model = Tagger("gru")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    with watch(model, out=out, every=1, tensors=True):
        for _ in range(3):
            twin = copy.deepcopy(model)
            model(X).sum().backward()
    with capture(twin) as expected:
        twin(X).sum().backward()
    actual = open_run(out).tensor("rnn.l0", "h", step=2, rank=0)
    np.testing.assert_allclose(actual, expected["rnn.l0", "h"], atol=1e-6)


def test_a_pass_without_sites_does_not_take_every_chosen_step(out):
    model = Tagger("gru")
    with watch(model, out=out, every=2):
        for _ in range(2):
            model.fc(torch.ones(4)).sum().backward()
            model(X).sum().backward()
    assert steps(out) == [(0, "dropped"), (1, "stored"), (2, "dropped"), (3, "stored")]


def test_steps_are_counted_after_the_parameters_are_swapped(out):
    model = Tagger("custom")
    with watch(model, out=out, every=2):
        model(X).sum().backward()
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
        for _ in range(2):
            model(X).sum().backward()
    assert steps(out) == stored(0, 2)


def test_a_model_that_was_made_just_for_the_call_is_held(out):
    net = Net(rnn=nn.GRU(2, 3))
    with watch(nn.ModuleList([net]), out=out):
        net.rnn = nn.LSTM(2, 3)
        net.rnn(X)[0].sum().backward()
    assert set(open_run(out).stats().signal) == {"h", "c"}


def test_a_child_forked_after_watch_says_that_it_is_not_recorded(out):
    script = """
import os, sys, torch
from sidecar.hooks import watch
rnn = torch.nn.GRU(2, 3)
with watch(rnn, out=sys.argv[1]):
    child = os.fork()
    rnn(torch.ones(4, 2))[0].sum().backward()
    os.waitpid(child, 0) if child else os._exit(0)
"""
    assert "a forked process is not recorded" in python("-c", script, out).stderr
    assert steps(out) == stored(0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("signals", ["state", "all"])
def test_the_users_storage_can_still_be_freed_as_fsdp_and_offloading_do(tmp_path, kind, signals):
    model, x, outputs = Tagger(kind), torch.randn(5, 3, 2), []
    model.rnn.register_forward_hook(lambda _, __, result: outputs.append(result[0]))
    with watch(model, out=tmp_path, every=1, signals=signals):
        for _ in range(2):
            model(x).sum().backward()
    tensors = [x, *outputs, *model.parameters(), *(each.grad for each in model.parameters())]
    assert all(each.untyped_storage().resizable() for each in tensors)


def test_a_cells_state_that_is_changed_in_place_late_in_a_run_is_not_blamed_on_the_cell(tmp_path):
    model = nn.ModuleDict({"cell": nn.LSTMCell(2, 4)})
    with watch(model, out=tmp_path, every=1, health=False, incidents="off"):
        for step in range(7):
            state = None
            for t in range(8):
                state = model.cell(torch.randn(3, 2), state)
                if (step, t) == (6, 5):
                    state[0][1] = torch.nan
            state[0].sum().backward()
    rows = open_run(tmp_path).stats()
    assert set(rows.step) >= set(range(6)) and not rows[rows.t <= 5].forward_nonfinite.any()
