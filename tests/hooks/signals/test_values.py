"""The forward values, against those of the unrolled loop."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, steer, tap, watch
from sidecar.hooks._replay import scan
from sidecar.readers import open_run
from sidecar.terms.errors import UsageError
from tests.hooks.models import KINDS, CellLoop, Elman, Stepped, Tagger
from tests.hooks.oracle import MODES, Case, Net, Tape, build, cases, close, unroll
from tests.mock_cuda import loading


def values_on(tape, mode, lengths):
    """By site and signal, `[steps, samples, size]`, with zeros past each sample's end."""
    found = {}
    for (site, signal), by_t in tape.tensors.items():
        if signal in ("h", "c") or signal.startswith("gate."):
            values = torch.stack([by_t[t] for t in sorted(by_t)]).detach()
            if signal == "gate.h" and mode == "RNN_RELU":
                values = values.relu()
            elif signal.startswith("gate."):
                values = values.tanh() if signal[-1] in "gnh" else values.sigmoid()
            present = torch.arange(len(values))[:, None] < torch.tensor(lengths)
            found[site, f"value.{signal}"] = values.cpu() * present[..., None]
    return found


def check(case, signals="values", tolerance=1e-9):
    with capture(case.net, signals=signals, loss_scale=8.0) as grads:
        (8 * case.fused_loss()).backward()
    case.unrolled_loss(tape := Tape())
    expected = values_on(tape, case.mode, case.lengths)
    assert {key for key in grads if key[1].startswith("value.")} == set(expected)
    for key, values in expected.items():
        close(grads[key], values, tolerance, str(key))
        assert grads.mask(key[0]).sum(0).tolist() == case.lengths


@settings(max_examples=20)
@given(case=cases)
def test_every_form_of_fused_module(device, case):
    if device.type == "cuda" and (loading.native is None or case.steps == 1):
        case.dropout = 0.0  # a card does not tell the oracle its masks, nor us for one timestep
    check(case.make(device=device))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("both", [False, True])
def test_with_the_state_in_float32_and_in_many_chunks(monkeypatch, mode, both):
    monkeypatch.setattr(scan, "_CHUNK_ROWS", 7)
    monkeypatch.setattr(scan, "_CHUNK_ELEMENTS", 1)
    check(Case(mode, 2, both, initial=True, steps=9).make(torch.float32), "state,values", 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_cell", [False, True])
def test_a_built_in_that_is_called_once_a_timestep_under_a_rule(device, mode, is_cell):
    rnn, x = build(mode, 2, 4).to(device).double(), torch.randn(5, 3, 2).to(device).double()
    model, path = (CellLoop.like(rnn), "cell") if is_cell else (Stepped(rnn), "rnn")
    unroll(rnn, x, tape := Tape())
    for rules in ([], [clamp(path, "h", 0.01)]):
        steering = steer(model, *rules) if rules else nullcontext()
        with steering, capture(model, signals="values") as grads:
            model(x)[0].sum().backward()
        for (_, signal), values in values_on(tape, mode, [5] * 3).items():
            close(grads[path if is_cell else "rnn.l0", signal], values, what=signal)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_custom_cell_and_a_tap(device, reentrant):
    def timestep(x_t, h):
        return tap(net.cell(x_t, h), "z") * 2

    net, x = Net(cell=Elman()).to(device), torch.randn(5, 3, 2).to(device).requires_grad_()
    with capture(net, signals="value.output") as grads:
        states = [x.new_zeros(3, 4)]
        for x_t in x:
            if reentrant is None:
                states.append(timestep(x_t, states[-1]))
            else:
                states.append(checkpoint(timestep, x_t, states[-1], use_reentrant=reentrant))
        states[-1].sum().backward()
    assert len(grads) == 2
    for site in ("cell", "z"):
        assert torch.equal(2 * grads[site, "value.output"], torch.stack(states[1:]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tensors", [False, True])
def test_stored_values_are_not_unscaled_and_give_no_finding(tmp_path, device, kind, tensors):
    model, x = Tagger(kind).to(device), torch.randn(5, 3, 2).to(device)
    scaler = torch.amp.GradScaler(device.type)
    recording = watch(model, out=tmp_path, every=1, signals="values", tensors=tensors)
    with recording, capture(model, signals="values") as grads:
        for _ in range(2):
            scaler.scale(model(x).mean()).backward()
    run = open_run(tmp_path)
    assert (model.site, f"value.{model.signal}") in grads
    for site, signal in grads:
        values = grads[site, signal].cpu()
        for table in (run.stats, run.aggregate):
            norms = table(site=site, signal=signal, steps=1).l2.tolist()
            close(torch.tensor(norms), values.norm(dim=(1, 2)), 1e-6)
        assert values.abs().max() > 1e-3
        if tensors:
            close(torch.tensor(run.tensor(site, signal, step=1)), values)
    assert {each.level for each in run.diagnose().findings} <= {"note"}


def test_values_must_be_asked_for_by_name():
    net = Net(rnn=nn.GRU(2, 3))
    with capture(net, signals="all,*,*.h") as grads:
        net.rnn(torch.randn(4, 2, 2))[0].sum().backward()
    assert grads.keys() and not [signal for _, signal in grads if signal.startswith("value")]
    with pytest.raises(UsageError, match=r"no site here has the signal 'value\.gate\.f'"):
        capture(net, signals="value.gate.f")
    with pytest.raises(UsageError):
        clamp("rnn", "value.h", 1.0)
