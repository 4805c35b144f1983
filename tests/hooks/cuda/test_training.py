"""Training loops on a GPU: training is as a twin's that nobody watches, and gradients are right."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, steer
from tests.hooks.cuda.twins import FORMS, Oracle, gradients, loss_of, make, same
from tests.hooks.oracle import close

pytestmark = pytest.mark.cuda
each_form = pytest.mark.parametrize("form", FORMS)
each_checkpoint = pytest.mark.parametrize("reentrant", [False, True])
BOUND = 0.004


def clamped(site, signal, t, grad):
    """The oracle's side of `clamp(..., "h", BOUND)`."""
    return grad.clamp(-BOUND, BOUND) if signal == "h" else grad


def in_checkpoints(model, x, reentrant):
    """A step with each two timesteps under a checkpoint. Returns the outputs and gradients."""
    torch.manual_seed(3)
    state, outputs = (), []
    for part in x.split(2):
        output, *state = checkpoint(model, part, *state, use_reentrant=reentrant)
        outputs.append(output)
    loss_of(torch.cat(outputs)).backward()
    return [*outputs, *gradients(model)]


@each_form
@each_checkpoint
def test_checkpoints(device, form, reentrant):
    model, twin, x = make(form, device)
    with capture(model) as grads:
        same(in_checkpoints(model, x, reentrant), in_checkpoints(twin, x, reentrant))
    Oracle(model).backward(x).check(grads)


@each_form
@each_checkpoint
def test_steering_under_checkpoints(device, form, reentrant):
    model, _, x = make(form, device)
    with steer(model, clamp(model.path, "h", BOUND)), capture(model) as grads:
        in_checkpoints(model, x, reentrant)
    oracle = Oracle(model, clamped).backward(x)
    oracle.check(grads)
    same(gradients(model), gradients(oracle.rnn))


@each_checkpoint
def test_rules_under_checkpoints_over_a_stack_with_dropout_and_without_cudnn(device, reentrant):
    """Torch draws these masks itself, so we and the oracle can draw them again."""
    model, twin, x = make("LSTM", device, dropout=0.5)
    steering = steer(model, clamp("rnn", "h", 1e6))
    with torch.backends.cudnn.flags(enabled=False), steering, capture(model) as grads:
        same(in_checkpoints(model, x, reentrant), in_checkpoints(twin, x, reentrant))
    torch.manual_seed(3)
    masks = [torch.nn.functional.dropout(x.new_ones(2, 3, 4), 0.5) for _ in range(3)]
    Oracle(model).backward(x, dropout=[torch.cat(masks).cpu()]).check(grads)


def test_a_steered_stack_with_dropout_trains_with_the_masks_that_torch_draws(device):
    model, _, x = make("LSTM", device, dropout=0.5)
    with steer(model, clamp("rnn", "h", 1e6)), capture(model) as grads:
        torch.manual_seed(3)
        loss_of(model(x)[0]).backward()
    torch.manual_seed(3)
    mask = torch.nn.functional.dropout(x.new_ones(6, 3, 4), 0.5)
    oracle = Oracle(model).backward(x, dropout=[mask.cpu()])
    oracle.check(grads)
    same(gradients(model), gradients(oracle.rnn))


def penalize(output, x):
    loss = loss_of(output)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + 100 * slope.square().sum()).backward()


@pytest.mark.parametrize("form", ["LSTMCell", "GRUCell"])
def test_a_gradient_penalty_through_a_cell(device, form):
    model, twin, x = make(form, device)
    oracle = Oracle(model)
    with capture(model, signals="h") as grads:
        for output in (twin(x)[0], oracle(x), model(x)[0]):
            penalize(output, x)
    same(gradients(model), gradients(twin))
    close(grads["rnn.cell", "h"], oracle.states()["rnn.cell", "h"])


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
def test_a_gradient_penalty_through_a_stack_is_named(device, form):
    model, twin, x = make(form, device)
    with pytest.warns(match="second-order"), capture(model) as grads:
        for each in (twin, model):
            with torch.backends.cudnn.flags(enabled=False):  # it has no second derivative
                output = each(x)[0]
            penalize(output, x)
    same(gradients(model), gradients(twin))
    with pytest.raises(KeyError, match="second-order"):
        grads["rnn.l0", "h"]


def scaled_steps(model, x, before_last=lambda: None):
    """Three steps under autocast, of which the second overflows. Returns the final scale."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scaler = torch.amp.GradScaler(init_scale=1024.0)
    for step, factor in enumerate([1, 1e9, 1]):
        if step == 2:
            before_last()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(model(x)[0]) * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@each_form
@pytest.mark.parametrize("steered", [False, True])
def test_autocast_with_a_scaler(device, form, steered):
    (model, twin, x), oracles = make(form, device, torch.float32), []
    change = clamped if steered else None
    steering = steer(model, clamp(model.path, "h", BOUND)) if steered else nullcontext()
    with steering, capture(model) as grads:
        scale = scaled_steps(model, x, lambda: oracles.append(Oracle(model, change)))
    assert scale == scaled_steps(twin, x) == 512
    oracles[0].backward(x).check(grads, 0.02)
    same(gradients(model), gradients(oracles[0].rnn), 0.02)
    if not steered:
        same(model.parameters(), twin.parameters(), 1e-3)


@each_form
def test_accumulation(device, form):
    model, twin, x = make(form, device)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, twin)]
    with capture(model) as grads:
        for _ in range(2):
            for part in x.split(1, dim=1):
                loss_of(twin(part)[0]).backward()
                loss_of(model(part)[0]).backward()
                Oracle(model).backward(part).check(grads)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    same(model.parameters(), twin.parameters())


@pytest.mark.parametrize("form", ["LSTM", "GRU"])
@pytest.mark.parametrize("lengths", [[6, 4, 1], [2, 6, 4]])
def test_packed_batches(device, form, lengths):
    model, twin, x = make(form, device)
    with capture(model) as grads:
        for each in (twin, model):
            packed = pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 6)
            loss_of(pad_packed_sequence(each.rnn(packed)[0])[0]).backward()
    same(gradients(model), gradients(twin))
    Oracle(model).backward(x, lengths=lengths).check(grads)


@each_form
def test_steering(device, form):
    """A bound that is never met changes nothing, and one that is met gives the oracle's result."""
    model, twin, x = make(form, device)
    with steer(model, clamp(model.path, "h", 1e6)):
        for each in (twin, model):
            loss_of(each(x)[0]).backward()
    same(gradients(model), gradients(twin))
    model.zero_grad()
    with steer(model, clamp(model.path, "h", BOUND)), capture(model) as grads:
        loss_of(model(x)[0]).backward()
    oracle = Oracle(model, clamped).backward(x)
    oracle.check(grads)
    same(gradients(model), gradients(oracle.rnn))
    assert grads[model.site(model.layers - 1), "h"].abs().max() == BOUND
