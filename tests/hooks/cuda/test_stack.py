"""Off the CPU a stack runs whole. Training is unchanged, and its inner layers are rebuilt."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, watch
from sidecar.readers import open_run
from tests.hooks.cuda.twins import Oracle, gradients, loss_of, make
from tests.hooks.oracle import AllOperations, Net, cases, close, no_waiting
from tests.mock_cuda import controls

pytestmark = pytest.mark.cuda
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


class KernelCalls(AllOperations):
    """Notes the shapes and options of each call of cuDNN."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._cudnn_rnn.default:
            self.calls.append((args[0].shape, args[0].stride(), args[0].dtype, *args[6:-1]))
        return func(*args, **(kwargs or {}))


@settings(max_examples=15)
@given(cases, st.sampled_from(DTYPES), st.booleans(), st.sampled_from([None, False, True]))
def test_recording_changes_no_call_bit_or_generator(device, case, dtype, autocast, reentrant):
    def train():
        with torch.autocast("cuda", enabled=autocast), KernelCalls() as kernel:
            if reentrant is None:
                loss = case.fused_loss()
            else:
                loss = checkpoint(lambda _: case.fused_loss(), case.x, use_reentrant=reentrant)
        loss.backward()
        with torch.no_grad():  # its masks show cuDNN's own state
            after = case.net.rnn(case.x)[0]
        return kernel.calls, [loss, after, torch.cuda.get_rng_state(), *case.take_grads()]

    if dtype is torch.bfloat16:  # which torch does not flatten
        warnings.filterwarnings("ignore", "RNN module weights")
    case.make(dtype, device)
    plain_calls, plain = train()
    with capture(case.net, signals="all") as grads:
        calls, recorded = train()
    assert len(calls) == 1 and calls == plain_calls and all(map(torch.equal, recorded, plain))
    assert len({site for site, _ in grads}) == case.layers * (1 + case.both)


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_masks_are_recovered_under_tf32_and_checkpoints(device, form, reentrant):
    """The input's gradient, which cuDNN gives too, has passed through the masks."""
    torch.backends.cudnn.allow_tf32 = True  # as it is by default. The fixture puts it back
    model, _, x = make(form, device, torch.float32, dropout=0.5)
    with capture(model, signals="input") as grads:
        for _ in range(2):
            x.grad = None
            outputs = (
                model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
            )
            loss_of(outputs[0]).backward()
            close(grads["rnn.l0", "input"], x.grad, 3e-3)
            assert not grads.approximate


@pytest.mark.mock_cuda
def test_a_step_is_approximate_if_its_masks_cannot_be_recovered(tmp_path, device):
    model, twin, x = make("LSTM", device, dropout=0.5)
    ways = [
        nullcontext,
        controls.masks_that_depend_on_weights,
        lambda: torch.backends.cudnn.flags(enabled=False),
        nullcontext,
    ]

    def train(model):
        torch.manual_seed(0)
        model(x)  # seeding cuDNN's dropout waits for the device
        for way in ways:
            with way(), no_waiting(device):
                loss_of(model(x)[0]).backward()
            yield

    with controls.lagging(), watch(model, out=tmp_path, every=1), capture(model) as grads:
        marks = [grads.approximate for _ in train(model)]
    list(train(twin))
    steps = open_run(tmp_path).steps()
    assert marks == steps.approximate.tolist() == [False, True, True, False]
    assert set(steps.status) == {"stored"}
    assert all(map(torch.equal, gradients(model), gradients(twin)))


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
@pytest.mark.parametrize("between", [lambda state: state, lambda state: state * 1])
def test_a_stack_that_is_called_once_a_timestep(device, form, between):
    found = []
    model, twin, x = make(form, device)
    for each in (model, twin.cpu()):
        state, outputs = (), []
        with capture(each, sites="rnn", signals="all") as grads:
            for x_t in x.to(next(each.parameters()).device).split(1):
                output, *state = each(x_t, *map(between, state))
                outputs.append(output)
            loss_of(torch.cat(outputs)).backward()
        found.append(grads)
    Oracle(model).backward(x).check(found[0])
    assert set(found[0]) == set(found[1]) and ("rnn.l0", "reach.h") in found[0]
    for key in found[0]:
        close(found[0][key], found[1][key], what=str(key))


def test_frozen_lower_layers_get_no_gradient_as_on_the_cpu(device):
    model, _, x = make("GRU", device)
    for weight in model.rnn.all_weights[0]:
        weight.requires_grad_(False)
    with capture(model) as grads:
        sum(map(loss_of, model(x.detach()))).backward()
    assert grads.keys() == [("rnn.l1", "h")]


def test_weights_that_change_between_forward_and_backward(device):
    model, _, x = make("LSTM", device)
    with capture(model, signals="input") as grads:
        output = model(x)[0]
        for weight in model.parameters():
            weight.data.mul_(1.5)
        loss_of(output).backward()
    close(grads["rnn.l0", "input"], x.grad)


def test_where_float16_delivers_no_gradient_the_record_has_none(device):
    net, x = Net(rnn=torch.nn.GRU(4, 16)).to(device), torch.randn(80, 8, 4, device=device)
    lags = {}
    for is_half, model in ((True, net), (False, copy.deepcopy(net).to(device))):
        x.requires_grad_().grad = None
        with capture(model, signals="h,reach") as grads:
            with torch.autocast("cuda", torch.bfloat16, enabled=is_half):  # cuDNN takes float16
                output = model.rnn(x)[0]
            loss_of(output[-1]).backward()
        found = x.grad, grads["rnn.l0", "h"], grads["rnn.l0", "reach.h"]
        lags[is_half] = [int(grad.flatten(1).any(1).sum()) for grad in found]
    real, state, reach = lags[True]
    assert real < 40 and real <= state == reach <= real + 6 and lags[False] == [80] * 3


def test_a_task_that_needs_those_lags_gets_the_underflow_finding(tmp_path, device):
    net = Net(rnn=torch.nn.GRU(1, 8)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    with watch(net, out=tmp_path):
        for x in torch.randn(41, 45, 32, 1).to(device):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                output = net.rnn(x)[0]
            (output[-1, :, 0] - x[4, :, 0]).square().mean().backward()
            optimizer.step()
    (found,) = [each for each in open_run(tmp_path).diagnose().findings if each.level != "note"]
    assert (
        found.code == "underflow" and 10 < found.evidence["last_lag"] < found.evidence["lag"] == 40
    )
