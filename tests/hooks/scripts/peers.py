"""Three gloo ranks that do not all take the same steps. Each saves plain autograd's norms.

Run under `sidecar run --every 1`. Models of different classes keep the cases apart.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.states = nn.GRUCell(3, 4), []

    def forward(self, x):
        state, self.states = None, []
        for row in x:
            state = self.cell(row, state)
            state.retain_grad()
            self.states.append(state)
        return state.square().mean()


class Uneven(Net): ...


class Split(Net): ...


class Twice(Net): ...


class Bare(Net): ...


def step(model, net, *key):
    """One backward pass. `key` names it the same on every rank that takes it."""
    model(torch.randn(4, 2, 3)).backward()
    norms.append([type(net).__name__, *key, [state.grad.norm().item() for state in net.states]])


dist.init_process_group("gloo")
rank, norms = dist.get_rank(), []
torch.manual_seed(rank)

ddp = DistributedDataParallel(net := Uneven())
for epoch in range(2):  # the longest rank takes 4 steps in each
    with ddp.join():
        for batch in range([[2, 4, 3], [4, 1, 3]][epoch][rank]):
            step(ddp, net, 4 * epoch + batch)

ddp = DistributedDataParallel(net := Twice())
with ddp.join():
    for _ in range(1 + (rank == 1)):
        with ddp.no_sync():
            ddp(torch.randn(4, 2, 3))
        step(ddp, net, 0)

groups = [dist.new_group([0]), dist.new_group([1, 2])]
ddp = DistributedDataParallel(net := Split(), process_group=groups[rank > 0])
for number in range(2):
    step(ddp, net, number)

step(net := Bare(), net, 0)

Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(norms))
dist.barrier()
dist.destroy_process_group()
