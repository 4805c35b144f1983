"""Losses that are scaled by something other than torch.amp.GradScaler itself."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sidecar.hooks import capture, watch
from sidecar.readers import open_run
from tests.hooks.oracle import Net, close


def loss_of(model, x):
    return (model(x)[0][-1, :, 0].float() - x[-1, :, 0]).square().mean()


def check(run, losses):
    close(torch.tensor(run.metrics().loss.tolist()), torch.tensor(losses), 1e-6)
    assert not len(run.incidents())
    assert not [each for each in run.diagnose().findings if each.level == "fault"]


def test_a_sharded_scaler_that_is_imported_later(tmp_path):
    model, losses = nn.GRU(4, 8), []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with watch(model, out=tmp_path, every=1, health=False):
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            scaler = ShardedGradScaler("cpu", growth_interval=1)
            for x in torch.randn(3, 8, 5, 4):
                optimizer.zero_grad()
                scaler.scale(loss := loss_of(model, x)).backward()
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.item())
    finally:
        dist.destroy_process_group()
    check(run := open_run(tmp_path), losses)
    assert run.steps().loss_scale.tolist() == [2**16, 2**17, 2**18]
    assert run.steps()["update"].tolist() == [0, 1, 2]


def test_a_scale_by_hand_and_an_optimizer_of_float32_copies(tmp_path):
    model, scale, losses, updates = nn.GRU(4, 8).half(), 2.0**20, [], [0]
    weights = list(model.parameters())
    copies = [each.detach().float().requires_grad_() for each in weights]
    optimizer = torch.optim.SGD(copies, 0.05)
    other = torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.05)
    with watch(model, out=tmp_path, every=1, health=False):
        for x in torch.randn(12, 8, 32, 4).half():
            model.zero_grad()
            ((loss := loss_of(model, x)) * scale).backward()
            other.step()
            is_finite = all(each.grad.isfinite().all() for each in weights)
            losses.append(loss.item())
            updates.append(updates[-1] + is_finite)
            if not is_finite:
                scale /= 2
                continue
            for copy, weight in zip(copies, weights, strict=True):
                copy.grad = weight.grad.float() / scale
            optimizer.step()
    check(run := open_run(tmp_path), losses)
    assert 0 < updates[-1] < 12 and run.steps()["update"].tolist() == updates[:-1]


@pytest.mark.parametrize(
    ("dtype", "scaled", "left", "is_said"),
    [
        (torch.float16, lambda loss: 64 * loss / 4, 1 / 4, False),
        (torch.float16, lambda loss: torch.tensor([64.0]) * loss, 1, False),
        (torch.float16, lambda loss: loss * 3, 3, False),
        (torch.float16, lambda loss: loss * 1000, 1000, True),
        (torch.float32, lambda loss: loss * 64, 64, False),
    ],
)
def test_which_factors_are_a_scale(recwarn, dtype, scaled, left, is_said):
    net, x = Net(rnn=nn.GRU(4, 8)).to(dtype), torch.randn(2, 3, 4).to(dtype)
    with capture(net) as grads:
        loss_of(net.rnn, x).backward()
        expected = grads["rnn.l0", "h"]
        scaled(loss_of(net.rnn, x)).backward()
    close(grads["rnn.l0", "h"], left * expected, 5e-3)
    assert ["--loss-scale" in str(each.message) for each in recwarn] == [True] * is_said
