"""Training that has never heard of the sidecar: python train.py HOW [ARGUMENT]."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

STEPS, T, SAMPLES = 3, 5, 32


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.LSTM(3, 4, num_layers=2, batch_first=True, dtype=torch.float64)

    def forward(self, x):
        return (self.rnn(x)[0] - 1).square().mean()


def data():
    return torch.randn(SAMPLES, T, 3, generator=torch.Generator().manual_seed(1)).double()


def train(model, after_step=lambda step: None):
    x = data()
    if dist.is_initialized():
        model, x = DistributedDataParallel(model), x.chunk(dist.get_world_size())[dist.get_rank()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
        after_step(step)
    if dist.is_initialized():
        del model  # torch can hang if DDP outlives its process group
        dist.barrier()
        dist.destroy_process_group()


def ddp():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(Net())


def spawned(rank):
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
    train(Net())


def spawn():
    torch.multiprocessing.spawn(spawned, nprocs=2)


def loaders():
    model = Net()
    for context in ("fork", "spawn", "fork"):  # the last is forked from a rank that is recording
        dataset = TensorDataset(data())
        for [x] in DataLoader(dataset, 16, num_workers=1, multiprocessing_context=context):
            model(x).backward()


def lightning():
    from lightning import pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.rnn = Net().rnn

        def training_step(self, batch, _):
            return Net.forward(self, batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=STEPS, **quiet)
    trainer.fit(Module(), DataLoader(TensorDataset(data()), 16))


def restart(out):
    """Watches by itself. The first time, rank 1 dies, and torchrun ends rank 0 with SIGTERM."""
    from sidecar.hooks import watch

    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]

    def fail(step):
        if step == 1 and attempt == "0":
            dist.barrier()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(120)

    model = Net()
    watch(model, out=out, every=1)
    rank, store = int(os.environ["RANK"]), Path(f"store-{attempt}").absolute()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train(model, fail)


def watched(out):
    from sidecar.hooks import watch

    model = Net()
    with watch(model, out=out, every=2):
        train(model)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
