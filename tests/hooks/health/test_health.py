"""When health checks run, what they store, and that training does not notice them."""

import copy
import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.hooks._health import dependence
from sidecar.hooks._health.schedule import HealthChecks, HealthPass
from sidecar.readers import open_run
from tests.hooks.health.rig import checked
from tests.hooks.models import KINDS, Elman, Tagger
from tests.hooks.oracle import Net, no_waiting
from tests.mock_cuda import controls, loading


def check_steps(every, first=0):
    checks = HealthChecks(None, every)
    return np.array([step for step in range(first, first + 3000) if checks.spec(step)])


@pytest.mark.parametrize(("every", "early", "later"), [(1, 10, 100), (7, 14, 105), (200, 200, 200)])
def test_checks_are_on_chosen_steps_and_thin_out(every, early, later):
    steps = check_steps(every)
    assert steps[:3].tolist() == [0, early, 2 * early] and not (steps % every).any()
    assert (steps < 1000).sum() <= 42 and set(np.diff(steps[steps >= 1100])) == {later}


def test_a_resumed_run_gets_its_first_checks_early_too():
    assert check_steps(10, first=5003)[:3].tolist() == [5010, 5020, 5030]


def train(model, steps, device, batch=6):
    """Truncated backpropagation. Gives the weights, and what each generator would draw next."""
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    state = None
    for x in torch.randn(steps, 7, batch, 2).to(device):
        output, *state = model.segment(x, *(state or model.start(x)))
        model.zero_grad()
        model.fc(output).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        state = [part.detach() for part in state]
    drawn = torch.rand(1), torch.rand(1, device=device), np.random.rand(), random.random()
    return [*model.parameters(), *map(torch.as_tensor, drawn)]


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_bit_identical(kind, device):
    model = Tagger(kind)
    twin = copy.deepcopy(model).to(device)
    with checked(model.to(device)) as checks:
        found = train(model, 21, device)
    assert np.isfinite(checks[2].values_of(model.site, "dependence")).sum() >= 21, "3 windows"
    assert all(map(torch.equal, found, train(twin, 21, device)))


def test_the_table_has_summaries_and_is_empty_without_health(tmp_path):
    on, off = Tagger("lstm"), Tagger("lstm")
    with watch(on, out=tmp_path, name="on"), watch(off, out=tmp_path, name="off", health=False):
        for model in (on, off):
            train(model, 21, "cpu", batch=40)
    run = open_run(tmp_path)
    table = run.health()
    assert set(table.model) == {"on"} and set(table.step) == {0, 10, 20}
    assert set(run.stats().signal) == {"h", "c"}
    for site in ("rnn.l0", "rnn.l1"):
        rows = run.health(site, steps=20).groupby("measure", observed=True)
        assert rows.get_group("reach").lag.tolist() == list(range(7))
        assert rows.get_group("dependence").lag.tolist() == list(range(70))
        assert set(rows.get_group("dependence").samples) == {40}
        assert rows.get_group("saturated").lag.isna().tolist() == [True]
        assert rows.size().max() == 70, "a row for each lag at most, and none for a sample"


class Tanh(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, mixes):
        ctx.save_for_backward(y := x.tanh())
        ctx.mixes = mixes
        return y.flip(1) if mixes else y

    @staticmethod
    def backward(ctx, grad):
        Tanh.calls += 1
        grad = grad.flip(1) if ctx.mixes else grad
        return grad.mul_(1 - ctx.saved_tensors[0] ** 2), None


class WithFunction(Elman):
    mixes = False

    def forward(self, x, h):
        return Tanh.apply(self.inner(torch.cat([x, h], -1)), self.mixes)


def check_of_loop(cell, x, call=lambda cell, *args: cell(*args)):
    """With a loss at every timestep, so that the real gradient alone shows no decay."""
    h, loss, Tanh.calls = x.new_zeros(16, 4), 0, 0
    with checked(Net(cell=cell), may_skip=True) as checks:
        for x_t in x:
            h = call(cell, x_t, h)
            loss = loss + h.square().sum()
        loss.backward()
    return checks[0]


def test_reach_crosses_an_elementwise_function_that_runs_only_once(device):
    cell, plain, x = WithFunction().to(device), Elman().to(device), torch.randn(9, 16, 2).to(device)
    plain.load_state_dict(cell.state_dict())
    check = check_of_loop(cell, x)
    assert Tanh.calls == 9 and not check.samples_of("cell", "skipped.function").any()
    expected = check_of_loop(plain, x).values_of("cell", "reach")
    np.testing.assert_allclose(check.values_of("cell", "reach"), expected, 1e-4)


def test_a_function_that_mixes_elements_is_skipped_and_said():
    cell = WithFunction()
    cell.mixes = True
    check = check_of_loop(cell, torch.randn(5, 16, 2))
    assert Tanh.calls == 5 and check.value("cell", "skipped.function") == 1
    assert not check.samples_of("cell", "reach").any()


def test_a_checkpoint_is_skipped_and_said():
    check = check_of_loop(
        WithFunction(), torch.randn(5, 16, 2), partial(checkpoint, use_reentrant=False)
    )
    assert Tanh.calls == 5 and ("cell", "skipped.graph") in check and ("cell", "reach") not in check


def test_a_failure_in_one_module_costs_no_other(monkeypatch):
    def failing(check, sites, lagged):
        if sites == ["first.l0"]:
            raise MemoryError
        working(check, sites, lagged)

    working, model = dependence._test, Net(first=nn.GRU(2, 4), second=nn.GRU(4, 4))
    monkeypatch.setattr(dependence, "_test", failing)
    with checked(model, may_skip=True) as checks:
        model.second(model.first(torch.randn(5, 16, 2))[0])[0].sum().backward()
    assert {("first.l0", "skipped.failed"), ("second.l0", "dependence")} <= set(checks[0])


@pytest.mark.parametrize("shape", [(5000, 2, 4), (3, 3000, 4), (8, 4, 600)])
def test_memory_is_bounded_for_long_sequences_large_batches_and_wide_layers(shape, monkeypatch):
    """Nothing grows with the square of a size, and no single tensor passes 8 MB."""
    steps, batch, width = shape
    model, largest, reduce = Net(rnn=nn.LSTM(width, width)), [], HealthPass.finish

    def profiled(self):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            measures = reduce(self)
        largest.append(max(event.nbytes() for event in seen.profiler.kineto_results.events()))
        return measures

    monkeypatch.setattr(HealthPass, "finish", profiled)
    with checked(model) as checks:
        model.rnn(torch.randn(shape))[0].sum().backward()
    assert 0 < largest[0] < 8e6
    assert len(checks[0]["rnn.l0", "reach"]) == min(steps, 1024)
    assert checks[0].samples_of("rnn.l0", "window")[0] == min(batch, 64)


@pytest.mark.cuda
def test_a_check_never_waits_for_the_device(tmp_path):
    device = torch.device("cuda")
    models = nn.ModuleDict({kind: Tagger(kind) for kind in KINDS})
    models["lstm"].rnn.dropout = 0.0  # cuDNN waits when it sets dropout up
    models["packed"] = nn.GRU(2, 80, bidirectional=True)
    x = torch.randn(7, 6, 2).to(device)
    packed = pack_padded_sequence(x, [3, 7, 5, 2, 7, 6], enforce_sorted=False)
    states = {kind: models[kind].start(x) for kind in KINDS}
    behind = nullcontext() if loading.native is None else controls.lagging()
    with watch(models.to(device), out=tmp_path), behind, no_waiting(device):
        for _ in range(11):
            with torch.autocast("cuda"):
                loss = models["packed"](packed)[1].sum()
                for kind in KINDS:
                    output, *state = models[kind].segment(x, *states[kind])
                    loss, states[kind] = loss + output.sum(), [part.detach() for part in state]
            loss.backward()
    table = open_run(tmp_path).health(steps=10)
    assert not table.measure.str.startswith("skipped").any()
    for measure in ("reach", "dependence", "saturated", "repeated"):
        assert table[table.measure == measure].site.nunique() == 8


@pytest.mark.mock_cuda
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("form", ["plain", "packed", "dropout"])
def test_a_check_takes_few_device_operations_however_long_the_sequence(kind, form, monkeypatch):
    def counted(self):
        with controls.counting() as kernels:
            measures = finish(self)
        counts.append(kernels.total())
        return measures

    finish, counts = HealthPass.finish, []
    monkeypatch.setattr(HealthPass, "finish", counted)
    model = kind(3, 8, 2, dropout=0.3 * (form == "dropout")).cuda()
    for steps in (100, 400):
        x = torch.randn(steps, 16, 3).cuda()
        if form == "packed":
            x = pack_padded_sequence(x, range(steps, steps - 16, -1))
        with checked(model) as checks:
            output = model(x)[0]
            (output.data if form == "packed" else output).square().sum().backward()
        assert np.isfinite(checks[0].values_of("model.l0", "reach")).sum() == steps
    assert counts[0] <= 440 and counts[1] - counts[0] <= 16


@pytest.mark.mock_cuda
def test_steps_before_a_check_are_kept_only_if_a_state_is_carried():
    for is_carried, expected in ((False, [0, 10, 20]), (True, [0, 10, 18, 19, 20])):
        model, state, kept = nn.GRU(2, 4).cuda(), None, []
        with checked(model), mock.patch.object(HealthPass, "discard", autospec=True) as discard:
            for step in range(21):
                output, last = model(torch.randn(32, 4, 2).cuda(), state)
                output.sum().backward()
                state = last.detach() if is_carried else None
                kept += [step] * (discard.call_count - len(kept))
        assert kept == expected
