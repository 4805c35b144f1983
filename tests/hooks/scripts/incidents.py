"""Trains with one bad sample. Usage: incidents.py ddp|forward|backward"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.hooks.incidents.runs import BAD, batch, loss_of
from tests.hooks.models import Tagger


def on_two_ranks():
    """Rank 1 has a spike, and later a NaN in the first of two micro-batches."""
    dist.init_process_group("gloo")
    model, rank = DistributedDataParallel(Tagger("gru")), dist.get_rank()
    optimizer, faults = torch.optim.SGD(model.parameters(), 0.0), {BAD: "spike", BAD + 3: "input"}
    for step in range(BAD + 4):
        optimizer.zero_grad()
        x, y = batch(2 * step + rank, faults.get(step) if rank else None)
        if step == BAD + 3:
            with model.no_sync():
                loss_of(model, x, y).backward()
            x, y = batch(rank)
        loss_of(model, x, y).backward()
        optimizer.step()


def killed_after(phase):
    model = Tagger("gru")
    for step in range(BAD + 1):
        loss = loss_of(model, *batch(step, "input" if step == BAD else None))
        if step < BAD or phase == "backward":
            loss.backward()
    os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
if sys.argv[1] == "ddp":
    on_two_ranks()
    dist.destroy_process_group()  # torch can hang if DDP is the last to let go of a Gloo group
else:
    killed_after(sys.argv[1])
