"""A step that is not recorded runs little Python, and can still be stored if it is an incident."""

import sys

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.incidents.runs import BAD, batch, loss_of, train


class Model(nn.Module):
    """`change` is given each timestep's `h`, or the whole output, and may replace it."""

    def __init__(self, rnn, change=lambda h: h):
        super().__init__()
        self.rnn, self.head, self.change = rnn, nn.Linear(8, 1), change

    def forward(self, x):
        if isinstance(self.rnn, nn.RNNBase):
            return self.head(self.change(self.rnn(x)[0]))
        state, outputs = None, []
        for row in x:
            state = self.rnn(row, state)
            if isinstance(state, tuple):
                state = self.change(state[0]), state[1]
            else:
                state = self.change(state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return self.head(torch.stack(outputs))


def python_calls(model, timesteps):
    """Those of the 16th step, which is neither recorded nor next to one that is."""
    optimizer, calls = torch.optim.SGD(model.parameters(), 0.01), []
    x = torch.randn(timesteps, 3, 2)
    for _ in range(16):
        calls.clear()
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        finally:
            sys.setprofile(None)
    return calls.count("call")


def added_calls(out, rnn, timesteps):
    model = Model(rnn)
    plain = python_calls(model, timesteps)
    with watch(model, out=out):
        return python_calls(model, timesteps) - plain


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_fused_layer_adds_the_same_few_calls_at_any_length(tmp_path, kind):
    short, long = (added_calls(tmp_path / str(n), kind(2, 8), n) for n in (5, 50))
    assert 0 < short == long <= 100


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_adds_at_most_three_calls_a_timestep(tmp_path, kind):
    short, long = (added_calls(tmp_path / str(n), kind(2, 8), n) for n in (5, 50))
    assert 0 < long - short <= 3 * 45 and short - 3 * 5 <= 100


def clamp_gradient(h):
    h.register_hook(lambda grad: grad.clamp(-50, 50))
    return h


@pytest.mark.parametrize("change", [clamp_gradient, torch.tanh, torch.clone])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.LSTMCell, nn.GRUCell])
def test_an_incident_has_the_numbers_of_a_recorded_step(tmp_path, kind, change):
    stats = []
    for every in (10, BAD):
        torch.manual_seed(0)
        model = Model(kind(2, 8), change)
        with watch(model, out=tmp_path / str(every), every=every):
            train(model, "spike")
        run = open_run(tmp_path / str(every))
        assert run.incidents()[["step", "captured"]].values.tolist() == [[BAD, "full"]]
        stats.append(run.stats(steps=BAD).drop(columns="entering"))
    pd.testing.assert_frame_equal(*stats, rtol=1e-4, atol=1e-7)


def erase(tensor):
    tensor.zero_()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.LSTMCell])
def test_an_input_that_is_overwritten_after_backward_reads_it_gives_no_wrong_record(tmp_path, kind):
    model = Model(kind(2, 8))
    with watch(model, out=tmp_path):
        train(model, None, steps=BAD)
        x, y = batch(BAD, "spike")
        next(model.rnn.parameters()).register_post_accumulate_grad_hook(lambda _: erase(x))
        loss_of(model, x, y).backward()
    [incident] = open_run(tmp_path).incidents().itertuples()
    assert (incident.step, incident.captured) == (BAD, "boundary") and "in place" in incident.reason


class BareLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.head = nn.Parameter(torch.eye(2) / 2), nn.Linear(2, 1)

    def forward(self, x):
        h, outputs = torch.zeros_like(x[0]), []
        for row in x:
            h = torch.tanh(row + h @ self.weight)
            outputs.append(h)
        return self.head(torch.stack(outputs))


def validate(model, batches):
    """Without `no_grad`. Returns the Python calls of the last batch."""
    x, calls = batch(0)[0], []
    for _ in range(batches):
        calls.clear()
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            output = model(x)
        finally:
            sys.setprofile(None)
    return calls.count("call") if output.requires_grad else None


MODELS = [lambda: Model(nn.LSTM(2, 8)), lambda: Model(nn.GRUCell(2, 8)), BareLoop]


@pytest.mark.parametrize("make", MODELS)
def test_validation_without_no_grad_is_soon_cheap_and_costs_no_record(tmp_path, make):
    stats = []
    for batches in (0, 8):
        torch.manual_seed(0)
        model = make()
        plain = validate(model, 1)
        with watch(model, out=tmp_path / str(batches)):
            train(model, None, steps=10)
            if batches:
                assert validate(model.eval(), batches) - plain < 60
            train(model.train(), None, steps=1)
        stats.append(open_run(tmp_path / str(batches)).stats(steps=10))
    assert len(stats[0])
    pd.testing.assert_frame_equal(*stats)


@pytest.mark.parametrize("make", MODELS)
def test_unused_forward_passes_in_training_mode_put_off_one_record(tmp_path, make):
    model = make()
    plain = validate(model, 1)
    with watch(model, out=tmp_path):
        train(model, None, steps=10)
        assert validate(model, 50) - plain < 60
        train(model, None, steps=10)
        validate(model, 50)
        train(model, None, steps=1)
    run = open_run(tmp_path)
    statuses = run.steps()[["step", "status"]].values.tolist()
    assert statuses == [[0, "stored"], [10, "dropped"], [11, "stored"], [20, "stored"]]
    assert set(run.health().step) == {0, 11, 20}


def test_a_checkpoints_repeated_calls_are_not_taken_for_validation(tmp_path):
    cell, h = nn.RNNCell(2, 8), torch.zeros(3, 8)
    with watch(cell, out=tmp_path):
        for row in torch.randn(60, 3, 2):
            h = checkpoint(
                lambda row, h: cell(row, cell(row, h)).sin(), row, h, use_reentrant=False
            )
        h.sum().backward()
    assert open_run(tmp_path).stats().t.max() == 119
