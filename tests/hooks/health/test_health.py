"""When health checks run, what they store, and that training does not notice them."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.hooks._health import sites
from sidecar.hooks._health.schedule import HealthChecks
from sidecar.readers import open_run
from tests.hooks.health.rig import checked
from tests.hooks.models import KINDS, Elman, Tagger
from tests.hooks.oracle import Net, no_waiting
from tests.mock_cuda import controls, loading


@pytest.mark.parametrize(("every", "early", "later"), [(1, 10, 50), (7, 14, 56), (100, 100, 100)])
def test_checks_are_on_chosen_steps_and_far_enough_apart(every, early, later):
    checks = HealthChecks(None, every)
    steps = np.array([step for step in range(2000) if checks.needs(step)])
    assert steps[0] == 0 and not (steps % every).any() and np.diff(steps).min() == early
    assert set(np.diff(steps[steps >= 1000])) == {later}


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
    if device.type == "cuda":
        model.rnn.dropout = 0.0  # cuDNN draws other masks for a recorded stack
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


class Counted(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        Counted.calls += 1
        return grad


class WithFunction(Elman):
    def forward(self, x, h):
        return Counted.apply(super().forward(x, h))


@pytest.mark.parametrize("reason", ["function", "graph"])
def test_what_must_not_run_twice_is_skipped_and_said(reason):
    model, h = Net(cell=WithFunction()), torch.zeros(16, 4)
    Counted.calls = 0
    with checked(model, may_skip=True) as checks:
        for x_t in torch.randn(5, 16, 2):
            if reason == "graph":
                h = checkpoint(model.cell, x_t, h, use_reentrant=False)
            else:
                h = model.cell(x_t, h)
        h.sum().backward()
    assert Counted.calls == 5
    assert ("cell", f"skipped.{reason}") in checks[0] and ("cell", "reach") not in checks[0]


def test_a_failure_at_one_site_costs_no_other(monkeypatch):
    def failing(at, lagged):
        if at.site.name == "rnn.l0":
            raise MemoryError
        working(at, lagged)

    working, model = sites.measure_dependence, Tagger("gru")
    monkeypatch.setattr(sites, "measure_dependence", failing)
    with checked(model, may_skip=True) as checks:
        model(torch.randn(5, 16, 2)).sum().backward()
    assert {("rnn.l0", "skipped.failed"), ("rnn.l1", "dependence")} <= set(checks[0])


@pytest.mark.parametrize("shape", [(5000, 2, 4), (3, 3000, 4), (8, 4, 600)])
def test_memory_is_bounded_for_long_sequences_large_batches_and_wide_layers(shape, monkeypatch):
    """Nothing grows with the square of a size, and no single tensor passes 8 MB."""
    steps, batch, width = shape
    model, largest, reduce = Net(rnn=nn.LSTM(width, width)), [], sites.SiteHealth.reduce

    def profiled(self, calls):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            reduce(self, calls)
        largest.append(max(event.nbytes() for event in seen.profiler.kineto_results.events()))

    monkeypatch.setattr(sites.SiteHealth, "reduce", profiled)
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
