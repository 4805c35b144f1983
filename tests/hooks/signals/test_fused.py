"""Every form of nn.LSTM, nn.GRU and nn.RNN against the oracle."""

import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize

from sidecar.hooks import capture
from sidecar.hooks._intercept import fused
from sidecar.hooks._replay import scan
from tests.hooks.oracle import MODES, Case, Net, Tape, build, cases, close, reach, unroll
from tests.mock_cuda import loading


def check_every_signal(case, tolerance=1e-9):
    with capture(case.net, signals="all") as grads:
        case.fused_loss().backward()
    totals = dict(zip(map(id, case.leaves()), case.take_grads(), strict=True))
    tape = Tape()
    case.unrolled_loss(tape).backward(retain_graph=True)
    expected = tape.grads()
    for site in {site for site, _ in expected}:
        expected |= reach(tape, site, case.lengths)
    assert set(grads.keys()) == set(expected) and not grads.approximate
    present = torch.arange(case.steps)[:, None] < torch.tensor(case.lengths)
    for (site, signal), values in expected.items():
        close(grads[site, signal], values, tolerance, f"{site} {signal}")
        assert torch.equal(grads.mask(site).cpu(), present)
        if signal.startswith("param."):
            weight = getattr(case.net.rnn, f"{signal[6:]}_{site[4:]}")
            close(grads[site, signal].sum(0), totals[id(weight)], tolerance * 100)


@settings(max_examples=25)
@given(case=cases)
def test_every_signal_of_every_form(device, case):
    if device.type == "cuda" and (loading.native is None or case.steps == 1):
        case.dropout = 0.0  # a card does not tell the oracle its masks, nor us for one timestep
    check_every_signal(case.make(device=device))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["time", "unsorted"])
def test_a_sequence_of_many_chunks(monkeypatch, mode, layout):
    monkeypatch.setattr(scan, "_CHUNK_ROWS", 7)
    monkeypatch.setattr(scan, "_CHUNK_ELEMENTS", 1)
    check_every_signal(Case(mode, 2, True, layout=layout, loss="everything", steps=9).make())


@pytest.mark.parametrize("mode", MODES)
def test_float32_takes_other_kernels(device, mode):
    dropout = 0.3 * (device.type == "cpu")
    case = Case(mode, 3, True, dropout=dropout, layout="batch", initial=True, loss="everything")
    check_every_signal(case.make(torch.float32, device), 2e-5)


@settings(max_examples=30)
@given(case=cases, dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_recording_changes_no_bit(case, dtype):
    case.make(dtype)
    plain = case.fused_loss()
    plain.backward()
    state, expected = torch.get_rng_state(), case.take_grads()
    with capture(case.net, signals="all") as grads:
        loss = case.fused_loss()
        loss.backward()
    assert grads.keys()
    assert torch.equal(loss, plain) and torch.equal(torch.get_rng_state(), state)
    for ours, theirs in zip(case.take_grads(), expected, strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)])
def test_half_precision(device, mode, dtype, tolerance):
    if dtype == torch.bfloat16:  # torch itself does not flatten these for cuDNN
        warnings.filterwarnings("ignore", message="RNN module weights")
    case = Case(mode, 2).make(dtype, device)
    with capture(case.net, signals="state,gates") as grads:
        case.fused_loss().backward()
    exact, tape = copy.copy(case), Tape()
    exact.net, exact.x = copy.deepcopy(case.net).double(), case.x.double()
    exact.slopes = [slope.double() for slope in case.slopes]
    exact.unrolled_loss(tape).backward()
    for key in grads:
        assert grads[key].dtype == torch.float32
        close(grads[key], tape[key], tolerance, str(key))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_module_stepped_in_a_loop_is_one_sequence(device, mode, masked, stride):
    """The loss takes both `output` and `h_n`, so each gets only part of the gradient."""
    case = Case(mode, 2, steps=6, loss="everything").make(device=device)
    rnn, state, outputs = case.net.rnn, None, []
    with capture(case.net, signals="all") as grads:
        for x in case.x.split(stride):
            if masked and state is not None:
                state = tuple(s * 1.0 for s in state) if mode == "LSTM" else state * 1.0
            output, state = rnn(x, state)
            outputs.append(output)
        case._loss(torch.cat(outputs), state if mode == "LSTM" else [state]).backward()
    with capture(case.net, signals="all") as whole:
        case.fused_loss().backward()
    assert set(grads.keys()) == set(whole.keys())
    for key in whole:
        close(grads[key], whole[key], what=str(key))


def test_a_model_that_is_itself_a_site():
    rnn = nn.GRU(2, 3, 2)
    with capture(rnn) as grads:
        rnn(torch.randn(4, 1, 2))[0].sum().backward()
    assert grads.keys() == [("model.l0", "h"), ("model.l1", "h")]


def expect_oracle(net, rnn, run, x, site="rnn"):
    with capture(net, signals="state,params") as grads:
        run().square().sum().backward()
    tape = Tape()
    unroll(rnn(), x, tape, site=site)[0].square().sum().backward()
    for key in grads:
        close(grads[key], tape[key], what=str(key))
    assert (f"{site}.l0", "param.weight_hh") in grads


def test_a_subclass_and_a_direct_keyword_call():
    class Doubled(nn.LSTM):
        def forward(self, *, data):
            return super().forward(input=2 * data)

    net, x = Net(rnn=Doubled(2, 3)).double(), torch.randn(4, 2, 2).double()
    expect_oracle(net, lambda: net.rnn, lambda: net.rnn.forward(data=x)[0], 2 * x)


def test_a_forward_that_was_bound_before_recording_began():
    net, x = Net(rnn=nn.GRU(2, 3)).double(), torch.randn(4, 2, 2).double()
    bound = net.rnn.forward
    expect_oracle(net, lambda: net.rnn, lambda: bound(x)[0], x)


def test_dropped_weights_are_those_that_the_call_used():
    class Drop(nn.Module):
        def forward(self, weight):
            drawn.append(nn.functional.dropout(weight, 0.5))
            return drawn[-1]

    drawn, x = [], torch.randn(4, 2, 2).double()
    net = Net(rnn=nn.LSTM(2, 3)).double()
    plain = copy.deepcopy(net.rnn)
    parametrize.register_parametrization(net.rnn, "weight_hh_l0", Drop())

    def as_used():
        plain.weight_hh_l0.data = net.rnn._flat_weights[1].detach()
        return plain

    expect_oracle(net, as_used, lambda: net.rnn(x)[0], x)
    assert not torch.equal(drawn[0] == 0, drawn[-1] == 0)


@pytest.mark.parametrize("mode", ["GRU", "RNN_TANH"])
def test_an_output_and_an_input_changed_in_place(mode):
    net = Net(rnn=build(mode, 2, 3, batch_first=True)).double()
    net.rnn.weight_ih_l0.requires_grad_(False)  # or autograd itself would need the input
    x, tape = torch.randn(2, 5, 2).double(), Tape()
    unroll(net.rnn, x.transpose(0, 1).clone(), tape)[0].relu().sum().backward()
    with capture(net, signals="state,gates") as grads:
        output = net.rnn(x)[0].relu_()
        x.zero_()
        output.sum().backward()
    for key in grads:
        close(grads[key], tape[key])


def test_a_closed_relu_stops_an_infinite_gradient():
    net = Net(rnn=nn.RNN(1, 8, nonlinearity="relu"))
    with capture(net, signals="gates") as grads:
        output = net.rnn(torch.randn(1, 4, 1))[0]
        output.backward(torch.full_like(output, torch.inf))
    assert torch.equal(grads["rnn.l0", "gate.h"] == 0, output == 0) and (output == 0).any()


@pytest.mark.parametrize("mode", MODES)
def test_sizes_at_which_the_replay_takes_other_products(mode):
    net, x = Net(rnn=build(mode, 70, 192, num_layers=2)), torch.randn(40, 30, 70)
    tape = Tape()
    unroll(net.rnn, x, tape)[0].square().sum().backward()
    with capture(net, signals="state,gates,inputs") as grads:
        net.rnn(x)[0].square().sum().backward()
    for key in grads:  # a relu that rounding opens or closes changes a few elements outright
        assert (grads[key] - tape[key]).norm() < (1e-2 if "RELU" in mode else 1e-5) * tape[
            key
        ].norm()


@pytest.mark.parametrize("wrong", [torch.zeros_like, lambda gates: gates.roll(1, 0)])
def test_gates_from_a_workspace_of_another_layout_are_not_believed(monkeypatch, wrong):
    read, used = fused.onednn_gates, []

    def misread(output):
        gates = read(output)
        used.append(gates is not None)
        return None if gates is None else wrong(gates)

    monkeypatch.setattr(fused, "onednn_gates", misread)
    check_every_signal(Case().make(torch.float32), 2e-5)
    assert used == [torch.backends.mkldnn.is_available()]
