"""The checks of a loss and of parameters, with no sidecar. test_findings.py has their findings."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import msgspec
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from sidecar.hooks._base.options import Options
from sidecar.hooks._base.private_nodes import saved_tensor, saved_value
from sidecar.hooks._watching.watcher import Watcher
from sidecar.protocol.launch import RecordConfig
from sidecar.terms.learning import LearningCheck
from tests.hooks.oracle import no_waiting
from tests.mock_cuda import controls, loading


@contextmanager
def checked(model, health=True):
    """Gives a dict, to which each check is added under its step."""
    checks = {}

    def emit_event(kind, detail, step):
        checks[step] = msgspec.convert(detail, LearningCheck)

    host = mock.Mock(is_explicit=True, **{"sender_for.return_value": None})
    host.named_sender.return_value.emit_event = emit_event
    watcher = Watcher(model, RecordConfig(health=health), Options.of(None, None, None, True), host)
    watcher.open()
    try:
        yield checks
    finally:
        watcher.close()
    assert not watcher.problems._error_types


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 8, batch_first=True), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def train(model, steps, device="cpu", forward=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        x = torch.randn(4, 5, 2, device=device)
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss((forward or model)(x), torch.ones(4, 5, 3, device=device)).backward()
        optimizer.step()


def classes():
    return torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), 240, True).view(60, 4)


def values():
    return torch.randn(60, 4, 3).exp() + torch.tensor([0.0, 5, -2])


def bits():
    return (torch.rand(60, 4, 3) < torch.tensor([0.1, 0.5, 0.8])).float()


def entropy(scores, y, **options):
    return F.cross_entropy(scores.transpose(1, 2), y, **options)


MASK = (torch.arange(240).view(60, 4, 1) % 3 > 0).float()
LOSSES = {
    "cross_entropy": (classes, entropy),
    "summed and divided": (classes, lambda s, y: entropy(s, y, reduction="sum") / 7),
    "ignore_index": (classes, partial(entropy, ignore_index=2)),
    "smoothed": (classes, partial(entropy, label_smoothing=0.2)),
    "weighted": (classes, partial(entropy, weight=torch.tensor([1.0, 2, 5]))),
    "gathered": (classes, lambda s, y: -s.log_softmax(2).gather(2, y[..., None]).mean()),
    "mse": (values, F.mse_loss),
    "mse, target first": (values, lambda s, y: F.mse_loss(y, s)),
    "masked": (values, lambda s, y: (F.mse_loss(s, y, reduction="none") * MASK).sum() / 160),
    "by hand": (values, lambda s, y: (y - s).square().mean()),
    "l1": (values, F.l1_loss),
    "huber": (values, partial(F.huber_loss, delta=4.0)),
    "bce": (bits, lambda s, y: F.binary_cross_entropy(s.sigmoid(), y)),
    "pos_weight": (bits, partial(F.binary_cross_entropy_with_logits, pos_weight=torch.ones(3) * 3)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_baseline_is_the_loss_of_the_best_constant(name):
    torch.manual_seed(0)
    (draw, loss_of), model = LOSSES[name], Net()
    y, scaler = draw(), torch.amp.GradScaler("cpu", init_scale=64)
    with checked(model) as checks:
        loss = loss_of(model(torch.randn(60, 4, 2)), y)
        scaler.scale(loss).backward()
    constant = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Rprop([constant], 0.1)
    for _ in range(50):
        optimizer.zero_grad()
        (best := loss_of(constant.repeat(60, 4, 1), y)).backward()
        optimizer.step()
    seen = checks[0].loss
    assert seen.is_whole and [seen.value, seen.part] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert seen.baseline == pytest.approx(best.item(), rel=0.015)


def test_a_loss_that_is_weighted_by_rewards_has_no_baseline():
    model = Net()
    with checked(model) as checks:
        losses = entropy(model(torch.randn(60, 4, 2)), classes(), reduction="none")
        (losses * torch.rand(60, 4)).mean().backward()
    assert (checks[0].loss.kind, checks[0].loss.baseline) == ("other", None)


def test_speed_is_how_far_the_weights_move():
    model = nn.Linear(4, 4, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with checked(model) as checks:
        for _ in range(11):
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert checks[10].parameters.speed == pytest.approx(1e-3, rel=1e-3)
    assert checks[10].parameters.rate == 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_is_the_same_and_a_checkpoint_recomputes_once(reentrant):
    def run(watching):
        torch.manual_seed(0)
        model, calls = Net(), []

        def loss_of(x):
            calls.append(1)
            states = model.rnn(x)[0]
            return F.mse_loss(model.head(states * states.softmax(1)), torch.ones(4, 5, 3))

        with watching(model):
            for _ in range(2):
                x = torch.randn(4, 5, 2, requires_grad=True)
                (checkpoint(loss_of, x, use_reentrant=reentrant) + loss_of(x)).backward()
        return len(calls), [each.grad.tolist() for each in model.parameters()], torch.rand(1)

    assert run(checked) == run(nullcontext)


def test_other_steps_run_none_of_this_code():
    model, steps = nn.Sequential(nn.Linear(2, 3)), []

    def note(frame, event, _):
        # `hooks` is asked only when the watcher's needs change.
        if "/_learning/" in frame.f_code.co_filename and frame.f_code.co_name != "hooks":
            called.add(len(steps) - 1)

    def forward(x):
        steps.append(1)
        return model(x)

    called = set()
    with checked(model) as checks:
        sys.setprofile(note)
        train(model, 200, forward=forward)
        sys.setprofile(None)
    assert list(checks) == [*range(0, 130, 10), 140, 160, 180]
    # The update before a check shows which optimizer to follow. The first check has none before it.
    assert called == {1, *checks, *(step - 1 for step in checks if step)}


@pytest.mark.cuda
def test_no_check_waits_for_the_device():
    device = torch.device("cuda", 0)
    model = Net().to(device)
    behind = nullcontext() if loading.native is None else controls.lagging()
    with checked(model) as checks:
        with behind, no_waiting(device):
            train(
                model, 21, device, lambda x: model(x).sum((1, 2), True).softmax(0).repeat(1, 5, 3)
            )
        torch.cuda.synchronize()
        train(model, 1, device)
    assert list(checks) == [0, 10, 20] and "softmax" in checks[0].loss.mixed_by
    assert checks[20].parameters.speed > 0 and not checks[20].parameters.not_cleared.count


@pytest.mark.mock_cuda
@pytest.mark.parametrize("name", ["cross_entropy", "by hand", "bce"])
def test_a_check_takes_few_device_operations(name):
    def launches(health):
        (draw, loss_of), model = LOSSES[name], nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 3))
        x, y = torch.randn(60, 4, 2).cuda(), draw().cuda()
        optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
        with checked(model, health):
            for _ in range(11):
                with controls.counting() as counts:
                    optimizer.zero_grad(set_to_none=False)
                    loss_of(model(x), y).backward()
                    optimizer.step()
        return counts

    added = launches(True) - launches(False)
    assert 0 < added.total() <= 30, added


def test_a_node_shows_what_it_saved_unless_a_hook_packed_it():
    x = torch.randn(2, 3, requires_grad=True)
    y = x.log_softmax(1)
    assert torch.equal(saved_tensor(y.grad_fn, "result"), y) and saved_value(y.grad_fn, "dim") == 1
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, pytest.fail):
        assert saved_tensor(x.log_softmax(1).grad_fn, "result") is None
