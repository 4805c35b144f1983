"""Trains a DDP model through a compiled function, which hides every module's call."""

import sys

import torch
from torch import distributed, nn

from tests.hooks.compiled.models import WIDTH, Stepped, batch

assert "torch._dynamo" not in sys.modules
distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
model = Stepped(nn.GRUCell(WIDTH, WIDTH), dropout=0.5)
first = torch.compile(lambda x: model(x).sum(), backend="eager")
first(batch(3)).backward()
later = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
for _ in range(2):
    later(batch(3)).sum().backward()
distributed.destroy_process_group()
