"""Rules against a hand-unrolled loop with hooks."""

from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sidecar.hooks import capture, clamp, clip_norm, rule, steer, tap
from sidecar.hooks._replay import arithmetic
from tests.hooks.models import CellLoop, Elman, OneNodeCell, Stepped
from tests.hooks.oracle import MODES, Case, Net, Tape, cases, close, no_waiting, reach

BOUND = 0.05


def by_norm(grad):
    return grad * (BOUND / grad.norm(dim=-1, keepdim=True)).clamp(max=1)


def by_place(t, grad):
    """Depends on the timestep and on the sample, so that a mix-up of either shows."""
    return grad * (1 + 0.1 * t) * torch.arange(1, len(grad) + 1, device=grad.device)[:, None]


RULES = {
    "clamp": (lambda *where: clamp(*where, BOUND), lambda t, g: g.clamp(-BOUND, BOUND)),
    "range": (lambda *where: clamp(*where, (0, BOUND)), lambda t, g: g.clamp(0, BOUND)),
    "norm": (lambda *where: clip_norm(*where, BOUND), lambda t, g: by_norm(g)),
    "rule": (lambda *where: rule(*where, lambda g, at: by_place(at.t, g)), by_place),
}


def hooked(case, name, signals, sites="*"):
    """The oracle's tape and gradients, with the rule as hooks."""

    def change(site, signal, t, grad):
        chosen = fnmatchcase(site, sites) and any(fnmatchcase(signal, s) for s in signals)
        return RULES[name][1](t, grad) if chosen else grad

    tape = Tape(change)
    case.unrolled_loss(tape).backward(retain_graph=True)
    return tape, case.take_grads()


def same(actual, expected, tolerance=1e-9):
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, tolerance)


@settings(max_examples=30)
@given(
    case=cases,
    name=st.sampled_from(list(RULES)),
    signals=st.sampled_from([["h"], ["gate.*"], ["input"], ["[hc]", "gate.*", "input"]]),
    sites=st.sampled_from(["rnn.*", "rnn.l0"]),
    steer_first=st.booleans(),
)
def test_any_rule_on_any_fused_module(device, case, name, signals, sites, steer_first):
    case.dropout *= device.type == "cpu"
    case.make(device=device)
    openers = [
        lambda: steer(case.net, RULES[name][0](sites, signals)),
        lambda: capture(case.net, signals="state,gates,inputs,params"),
    ]
    with openers[not steer_first]() as first, openers[steer_first]() as second:
        case.fused_loss().backward()
    grads, actual = second if steer_first else first, case.take_grads()
    tape, expected = hooked(case, name, signals, sites)
    same(actual, expected)
    for key, values in tape.grads().items():
        close(grads[key], values, what=str(key))


@pytest.mark.parametrize("signal", ["c", "gate.*"])
def test_problem_5_a_clamp_inside_nn_lstm(device, signal):
    case = Case(steps=12).make(torch.float32, device)
    case.slopes[0] *= 20

    def run():
        with no_waiting(device):
            case.fused_loss().backward()
        return case.take_grads()

    plain = run()
    with steer(case.net, clamp("rnn", signal, 1.0)):
        actual = run()
    tape = Tape(lambda _, name, t, g: g.clamp(-1, 1) if fnmatchcase(name, signal) else g)
    case.unrolled_loss(tape).backward()
    same(actual, case.take_grads(), 1e-5)
    assert (actual[0] - plain[0]).abs().max() > 0.1
    with steer(case.net, clamp("rnn", signal, 1e6)):
        same(run(), plain, 1e-5)
    assert all(map(torch.equal, run(), plain))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("both", [False, True])
def test_a_layer_large_enough_for_onednn_on_a_slice_of_a_wider_input(monkeypatch, kind, both):
    def gradients(dtype):
        net.to(dtype).zero_grad()
        with steer(net, clamp("rnn", "h", 0.5)):
            (net.rnn(wide.to(dtype)[..., :64])[0] * slope).sum().backward()
        return [parameter.grad.double() for parameter in net.parameters()]

    def spy(x, weight, *rest):
        dense.append(weight.is_mkldnn or weight.is_contiguous() or weight.t().is_contiguous())
        return product(x, weight, *rest)

    product, dense = arithmetic.onednn_linear, []
    monkeypatch.setattr(arithmetic, "onednn_linear", spy)
    net = Net(rnn=kind(64, 128, 2, bidirectional=both))
    wide, slope = torch.randn(40, 32, 80), torch.randn(40, 32, 128 * (1 + both))
    same(gradients(torch.float32), gradients(torch.float64), 1e-4)  # the oracle checks float64
    assert all(dense) and bool(dense) == torch.backends.mkldnn.is_available()


def test_onednn_is_never_given_a_weight_with_gaps(monkeypatch):
    monkeypatch.setattr(arithmetic, "_suits_onednn", lambda *_: True)
    monkeypatch.setattr(arithmetic, "onednn_linear", lambda x, weight, *_: weight)
    weight = torch.randn(4, 8)[:, :3]
    given = arithmetic.linear(torch.ones(2, 3), weight)
    assert given.is_contiguous() and torch.equal(given, weight)


FORMS = {
    "cell": CellLoop.like,
    "one node": lambda rnn: CellLoop.like(rnn, OneNodeCell),
    "stepped": Stepped,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("signal", ["h", "c", "gate.*", "input"])
def test_one_rule_gives_one_result_on_every_form_of_lstm(device, form, name, signal):
    case = Case(loss="everything", initial=True).make(device=device)
    model = FORMS[form](case.net.rnn)
    site = "rnn.l0" if form == "stepped" else "cell"
    with steer(model, RULES[name][0](site, signal)), capture(model, signals="all") as grads:
        case._loss(*model(case.x, tuple(case.state))).backward()
    actual = case.take_grads()
    tape, expected = hooked(case, name, [signal])
    same(actual, expected)
    for (_, each), values in (tape.grads() | reach(tape, "rnn.l0", case.lengths)).items():
        close(grads[site, each], values, what=each)


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_other_cells(mode):
    case = Case(mode, layout="unsorted").make()
    loop = CellLoop.like(case.net.rnn)
    with steer(loop, clamp("cell", "state,gates", BOUND)):
        case._loss(*loop(case.x, None, case.lengths)).backward()
    same(case.take_grads(), hooked(case, "clamp", ["h", "gate.*"])[1])


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("signal", ["output", "input.1"])
@pytest.mark.parametrize("pattern", ["cell", "c*"])
def test_a_custom_cell(device, name, signal, pattern):
    net = Net(cell=Elman()).to(device, torch.float64)
    x = torch.randn(4, 3, 2).to(device, torch.float64)
    tape = Tape(lambda _, each, t, g: RULES[name][1](t, g) if each == signal else g)

    def run(note):
        net.zero_grad()
        h, loss = x.new_zeros(3, 4).requires_grad_(), 0
        for t, x_t in enumerate(x):
            h = note("cell", "output", t, net.cell(x_t, note("cell", "input.1", t, h)))
            loss = loss + h.sum()
        loss.backward()
        return [parameter.grad for parameter in net.parameters()]

    expected = run(tape)
    with steer(net, RULES[name][0](pattern, signal)), capture(net, signals="all") as grads:
        same(run(lambda *args: args[-1]), expected)
    for key, values in tape.grads().items():
        close(grads[key], values)


def test_problem_2_a_rule_on_the_input_of_a_linear_reaches_the_lstm():
    net, x = Net(rnn=nn.LSTM(6, 32, 3), fc=nn.Linear(32, 3)).double(), torch.randn(9, 1, 6).double()
    seen = []

    def only_late(grad, at):
        seen.append((at.t, at.site, at.signal, at.module, at.inputs[0].shape, at.output.shape))
        return grad * (at.t >= 6)

    net.fc(net.rnn(x)[0])[6:].sum().backward()
    expected = [parameter.grad for parameter in net.rnn.parameters()]
    net.zero_grad()
    with steer(net, rule("fc", "input", only_late), time_dim={"fc": 0}):
        net.fc(net.rnn(x)[0]).sum().backward()
    same([parameter.grad for parameter in net.rnn.parameters()], expected)
    assert net.fc.bias.grad.eq(9).all()
    assert seen == [(t, "fc", "input", net.fc, (9, 1, 32), (9, 1, 3)) for t in range(8, -1, -1)]


def test_at_has_the_call_as_it_was():
    net, x, seen = Net(cell=nn.GRUCell(2, 3)), torch.randn(3, 1, 2), {}
    with steer(net, rule("cell", "h", lambda grad, at: seen.setdefault(at.t, at) and grad)):
        h, outputs = torch.zeros(1, 3), []
        for x_t in x:
            h = net.cell(hx=h, input=x_t)
            outputs.append(h.detach().clone())
            h.mul_(2)
        h.sum().backward()
    for t, at in seen.items():
        assert torch.equal(at.inputs[0], x[t]) and torch.equal(at.output, outputs[t])
    assert list(seen) == [2, 1, 0]


def test_rules_act_in_order_and_once_on_a_tensor_returned_twice():
    class Twice(nn.Linear):
        def forward(self, h):
            return (super().forward(h),) * 2

    net = Net(cell=Twice(1, 1))
    rules = rule("cell", "state", lambda g, at: g * 3), clamp("cell", "output.1", 5)
    with steer(net, *rules), steer(net, rule("cell", "output.*", lambda g, at: g + 1)):
        sum(net.cell(torch.ones(1))).backward()
    assert net.cell.bias.grad.item() == 6


def test_a_rule_on_a_view_that_is_changed_in_place_and_on_a_tap():
    net = Net(fc=nn.Linear(2, 2))
    with steer(net, clamp("fc", "output", 3), rule("y", "output", lambda g, at: g * 2)):
        tap(net.fc(torch.ones(2, 3, 2)).mul_(10) + 0, "y").sum().backward()
    assert net.fc.bias.grad.tolist() == [18, 18]


def test_clip_norm_is_right_where_squares_overflow():
    net = Net(fc=nn.Linear(1, 2))
    with steer(net, clip_norm("fc", "output", 5)), capture(net, sites="fc") as grads:
        net.fc(torch.ones(3, 1)).backward(torch.tensor([[3e37, 4e37], [3e-30, 4e-30], [0, 0]]))
    close(grads["fc", "output"][0], torch.tensor([[3, 4], [3e-30, 4e-30], [0, 0]]), 1e-6)
    assert grads["fc", "output"][0, 1, 0] == torch.tensor(3e-30)


@pytest.mark.parametrize("form", ["fused", "cell"])
def test_rules_leave_a_create_graph_pass_alone(form):
    case = Case("GRU").make()
    model = Stepped(case.net.rnn) if form == "fused" else CellLoop.like(case.net.rnn)

    def second_order():
        (slope,) = torch.autograd.grad(case._loss(*model(case.x)), case.x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), case.x, create_graph=True)[0]

    expected = second_order()
    with steer(model, clamp("*", "h", 1e-6)):
        same(second_order(), expected)


def test_closing_between_forward_and_backward_restores_plain_gradients():
    case = Case().make()
    case.fused_loss().backward()
    expected = case.take_grads()
    with steer(case.net, clamp("rnn", "c", 1e-6)):
        loss = case.fused_loss()
    loss.backward()
    same(case.take_grads(), expected)


def test_a_module_swapped_in_later_is_steered_too():
    net = Net(rnn=nn.GRU(2, 3))
    with steer(net, clamp("rnn", "h", 0)):
        net.rnn = nn.LSTM(2, 3)
        net.rnn(torch.randn(3, 1, 2))[0].sum().backward()
    assert not net.rnn.weight_hh_l0.grad.any()
