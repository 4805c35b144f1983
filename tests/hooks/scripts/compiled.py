"""Trains a compiled model under DDP, through a compiled function. Prints a digest of the end."""

import hashlib
import sys

import torch
from torch import distributed, nn

from tests.hooks.compiled.models import WIDTH, Stepped

assert "torch._dynamo" not in sys.modules
distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Stepped(nn.GRUCell(WIDTH, WIDTH), 0.5))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = torch.compile(model, backend=sys.argv[1])
torch.manual_seed(distributed.get_rank())
for _ in range(3):
    optimizer.zero_grad()
    run(torch.randn(3, 2, WIDTH)).square().sum().backward()
    optimizer.step()
end = (*model.parameters(), torch.get_rng_state())
print(
    "DIGEST",
    distributed.get_rank(),
    hashlib.md5(b"".join(each.detach().numpy().tobytes() for each in end)).hexdigest(),
)
distributed.destroy_process_group()
