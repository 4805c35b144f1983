"""Trains one task. It knows nothing of the sidecar."""

import itertools
import os
import statistics

import problems
import torch
import torch.distributed as dist
from networks import Net
from remedy import Remedy
from task import Task
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def loss_of(prediction: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return nn.functional.mse_loss(prediction, y)
    return nn.functional.cross_entropy(prediction.flatten(0, 1), y.flatten())


def train(task: Task, seed: int, fix: str = "") -> float:
    """The final loss, as a share of that of a model that ignores its input."""
    remedy = Remedy(fix)
    task = remedy.changed(task)
    torch.manual_seed(seed + 1000 * int(os.environ.get("RANK", 0)))
    problem = getattr(problems, task.problem)(task)
    model = Net(task, problem)
    optimizer = torch.optim.Adam(model.parameters(), task.rate)
    remedy.before_training(model, optimizer)
    forward = DistributedDataParallel(model) if dist.is_initialized() else model
    state, losses = None, []
    for x, y, carry, lengths in itertools.islice(problem.batches, task.steps):
        if not problem.has_symbols:
            x = remedy.inputs(x * task.input_scale + task.input_offset)
        loss = loss_of(forward(x, state, lengths, len(y)), y)
        optimizer.zero_grad()
        loss.backward()
        if carry:
            with torch.no_grad():
                _, state = model.recur(x[:carry], state)
        if task.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return statistics.fmean(losses[-30:]) / problem.chance
