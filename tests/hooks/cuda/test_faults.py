"""What can go wrong only on a device: with cuDNN, autograd's device thread, TF32 or no float64."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, rule, steer, watch
from sidecar.readers import open_run
from sidecar.terms.errors import UsageError
from tests.hooks.cuda.twins import Oracle, gradients, loss_of, make, same
from tests.hooks.oracle import close
from tests.mock_cuda import controls

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_on_a_checkpoint_over_a_stack_with_dropout_raises(device, reentrant, dtype):
    model, _, x = make("LSTM", device, dtype, dropout=0.5)
    warnings.filterwarnings(
        "ignore", message="grad-sidecar|RNN module weights"
    )  # bfloat16 is not flat
    raising = pytest.raises((UsageError, RuntimeError), match="dropout")
    with raising, steer(model, clamp("rnn", "h", 0.01)):
        loss_of(checkpoint(model, x, use_reentrant=reentrant)[0]).backward()


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
def test_a_steered_penalty_whose_forward_alone_is_without_cudnn(device, form):
    def penalize(model):
        with torch.backends.cudnn.flags(enabled=False):
            loss = loss_of(model(x)[0])
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        return gradients(model)

    model, twin, x = make(form, device)
    with steer(model, clamp("rnn", "h", 1e6)), pytest.warns(match="second-order"):
        same(penalize(model), penalize(twin))


def test_parameters_that_are_repointed_between_two_forward_passes(device):
    def train(model):
        first = model(x)[0]
        for parameter in model.parameters():
            parameter.data = parameter.data * 2
        model.rnn.flatten_parameters()
        (loss_of(first) + loss_of(model(x)[0])).backward()
        return gradients(model)

    model, twin, x = make("LSTM", device)
    oracle = Oracle(model).backward(x)
    with capture(model) as grads:
        same(train(model), train(twin))
    close(grads["rnn.l0", "h", 0], oracle.states()["rnn.l0", "h"])


@pytest.mark.parametrize("form", ["LSTM", "LSTMCell"])
def test_a_pass_nested_in_a_hook_on_a_cpu_tensor_is_not_steered(device, form):
    def train(model):
        output, inner = model(x)[0], []
        on_host = output.cpu()

        def nested(grad):
            inner.extend(torch.autograd.grad(output, x, grad.to(device), retain_graph=True))

        on_host.register_hook(nested)
        loss_of(on_host).backward()
        return inner

    def halve(grad, at):
        timesteps.append(at.t)
        return grad / 2

    (model, twin, x), timesteps = make(form, device), []
    with steer(model, rule(model.site(0), "h", halve)):
        inner = train(model)
    assert timesteps == [5, 4, 3, 2, 1, 0]
    same(inner, train(twin))


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
@pytest.mark.parametrize("steered", [False, True])
def test_the_replay_does_not_use_tf32(device, form, steered):
    model, _, x = make(form, device, torch.float32)
    torch.set_float32_matmul_precision("high")
    try:
        steering = steer(model, clamp("rnn", "h", 1e6)) if steered else nullcontext()
        with steering, capture(model) as grads:
            loss_of(model(x)[0]).backward()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    Oracle(model).backward(x).check(grads, 2e-5)


@pytest.mark.mock_cuda
def test_a_device_without_float64(tmp_path, device):
    """The first step has only its loss scale on that device, and the second its model too."""
    scale = torch.tensor(8.0, device=device)
    model, _, x = make("GRU", "cpu", torch.float32)
    expected = Oracle(model).backward(x).states()["rnn.l0", "h"].norm(dim=(1, 2))
    with controls.without_float64(), watch(model, out=tmp_path, every=1, loss_scale=lambda: scale):
        for place in ("cpu", device):
            (8 * loss_of(model.to(place)(x.to(place))[0])).backward()
    run = open_run(tmp_path)
    assert run.steps().loss_scale.tolist() == [8, 8]
    for step in (0, 1):
        norms = run.stats(site="rnn.l0", steps=step).sort_values("t").l2
        close(torch.tensor(norms.tolist()), expected, 1e-5)
