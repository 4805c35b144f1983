"""Trains a GRU with DDP, under mpirun or srun. The ranks meet through the file that is named."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        rank, ranks = os.environ["OMPI_COMM_WORLD_RANK"], os.environ["OMPI_COMM_WORLD_SIZE"]
    else:
        rank, ranks = os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"]
    meeting = Path(sys.argv[1]).absolute().as_uri()
    dist.init_process_group("gloo", meeting, rank=int(rank), world_size=int(ranks))
    torch.manual_seed(int(rank))
    model = nn.parallel.DistributedDataParallel(nn.GRU(1, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(30):
        series = torch.randn(20, 16, 1)
        loss = (model(series)[0][-1, :, 0] - series[-1, :, 0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after `main`: torch can hang if DDP outlives this
