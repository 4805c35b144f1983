"""Loops over LSTMCell, GRUCell and RNNCell."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sidecar.hooks import capture
from tests.hooks.models import CellLoop, OneNodeCell
from tests.hooks.oracle import MODES, Case, Net, Tape, build_cell, close, reach


def check_against_oracle(case, loop):
    with capture(loop, signals="all") as grads:
        case._loss(*loop(case.x, case.state, case.lengths)).backward()
    tape = Tape()
    case.unrolled_loss(tape).backward(retain_graph=True)
    expected = tape.grads() | reach(tape, "rnn.l0", case.lengths)
    assert {signal for _, signal in grads} == {signal for _, signal in expected}
    for (_, signal), values in expected.items():
        close(grads["cell", signal], values, what=signal)


@settings(max_examples=30)
@given(
    case=st.builds(
        Case,
        mode=st.sampled_from(MODES),
        bias=st.booleans(),
        initial=st.booleans(),
        layout=st.sampled_from(["time", "unsorted"]),
        loss=st.sampled_from(["all", "one", "finals", "everything"]),
    )
)
def test_every_signal_with_and_without_masks(device, case):
    case.make(device=device)
    check_against_oracle(case, CellLoop.like(case.net.rnn))


@pytest.mark.parametrize("layout", ["time", "unsorted"])
@pytest.mark.parametrize("loss", ["all", "finals"])
def test_c_means_the_same_when_one_node_makes_both_states(layout, loss):
    case = Case(layout=layout, loss=loss).make()
    check_against_oracle(case, CellLoop.like(case.net.rnn, OneNodeCell))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["time", "unsorted"])
def test_recording_changes_no_bit(mode, layout):
    case = Case(mode, layout=layout).make(torch.float32)
    loop = CellLoop.like(case.net.rnn)
    case._loss(*loop(case.x, None, case.lengths)).backward()
    expected = case.take_grads()
    with capture(loop, signals="all"):
        case._loss(*loop(case.x, None, case.lengths)).backward()
    assert all(map(torch.equal, case.take_grads(), expected))


def test_a_subclass_with_other_maths_is_a_module_like_any_other():
    class Leaky(nn.GRUCell):
        def forward(self, x, h):
            return 0.5 * h + x @ self.weight_ih[:3].T

    net, h = Net(cell=Leaky(2, 3)), torch.zeros(1, 3)
    with capture(net) as grads:
        for x in torch.randn(3, 1, 2):
            h = net.cell(x, h)
        h.sum().backward()
    assert grads.keys() == [("cell", "output")]
    assert grads["cell", "output"][:, 0, 0].tolist() == [0.25, 0.5, 1]


def test_steps_that_backward_never_reached_are_absent():
    net, states = Net(cell=nn.GRUCell(2, 3)), [None]
    with capture(net) as grads:
        for x in torch.randn(5, 2, 2):
            states.append(net.cell(x, states[-1]))
        loss = states[3].sum()
        del states
        loss.backward()
    assert grads.mask("cell").all(1).tolist() == [True, True, True, False, False]
    assert grads["cell", "h"].shape == (5, 2, 3) and not grads["cell", "h"][3:].any()


@pytest.mark.parametrize("mode", MODES[:2])
def test_an_unbatched_cell_is_one_sample(mode):
    net, x = Net(cell=build_cell(mode, 2, 3)).double(), torch.randn(4, 2).double()

    def run(inputs):
        state = None
        with capture(net, signals="all") as grads:
            for step in inputs:
                state = net.cell(step, state)
            state[0].sum().backward() if mode == "LSTM" else state.sum().backward()
        return grads

    unbatched, batched = run(x), run(x[:, None])
    assert set(unbatched) == set(batched)
    for key in batched:
        close(unbatched[key], batched[key])


def test_a_batch_that_shrinks():
    net, h, states = Net(cell=nn.RNNCell(2, 3)), torch.zeros(3, 3), []
    with capture(net, signals="all") as grads:
        for size in (3, 3, 2, 1):
            h = net.cell(torch.randn(size, 2), h[:size])
            h.retain_grad()
            states.append(h)
        sum(state.sum() for state in states).backward()
    assert grads.mask("cell").sum(1).tolist() == [3, 3, 2, 1]
    assert grads.mask("cell", signal="reach.h").sum(0).tolist() == [4, 3, 2]
    for t, state in enumerate(states):
        assert torch.equal(grads["cell", "h"][t, : len(state)], state.grad)
    close(grads["cell", "param.weight_hh"].sum(0), net.cell.weight_hh.grad, 1e-5)
