"""Small trainings with one fault, at a step that `every=10` does not choose."""

import copy
import json
from contextlib import nullcontext

import torch
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.models import Tagger

BAD, SAMPLE, T = 13, 2, 4
STEPS, BATCH = 7, 5


def batch(step, fault=None, device="cpu"):
    x, y = torch.randn(2, STEPS, BATCH, 2, generator=torch.Generator().manual_seed(step))
    y = y[..., :1].clone()
    if fault in ("input", "skip"):
        x[T, SAMPLE, 1] = torch.nan
    elif fault == "target":
        y[T, SAMPLE] = torch.nan
    elif fault == "spike":
        y[T, SAMPLE] = 1e5
    if device == "cpu":
        return x, y
    return tuple(part.pin_memory().to(device, non_blocking=True) for part in (x, y))


def loss_of(model, x, y, reentrant=None):
    if reentrant is None:
        return (model(x) - y).square().mean()
    output = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
    return (output - y).square().mean()


def train(model, fault, steps=BAD + 1, micro=1, reentrant=None, autocast=False, bad=(BAD,)):
    """Returns each step's loss and gradient norm, as a user's own log would have them."""
    torch.manual_seed(1)
    optimizer, log = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(steps):
        x, y = batch(step, fault if step in bad else None)
        with torch.autocast("cpu") if autocast else nullcontext():
            loss = loss_of(model, x, y, reentrant)
        if fault == "skip" and not loss.isfinite():
            continue
        loss.backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
        log.append((loss.item(), norm.item()))
        if step % micro == micro - 1:
            if norm < 100:
                optimizer.step()
            optimizer.zero_grad()
    return log


def watched(out, kind, fault, options=None, **training):
    """The run and the model, whose weights must end as those of an unwatched twin."""
    torch.manual_seed(0)
    model = Tagger(kind)
    twin = copy.deepcopy(model)
    train(twin, fault, **training)
    with watch(model, out=out, **options or {}):
        log = train(model, fault, **training)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    return open_run(out), model, log


def details(run, kind):
    events = run.events()
    return [json.loads(detail) for detail in events[events.kind == kind].detail]


def place(found):
    return found.step, found.rank, found.sample, found.t, found.source
