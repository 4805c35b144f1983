"""An LSTM that must name the first word of a long line. It knows nothing of the sidecar.

With torch's own initialisation it never learns. With --chrono it does.

python scripts/examples/first_word.py [--chrono]
torchrun --nproc-per-node 2 scripts/examples/first_word.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES, WORDS, LENGTH, BATCH = 4, 12, 100, 32


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.rnn = nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, lines: torch.Tensor) -> torch.Tensor:
        states, _ = self.rnn(self.embed(lines))
        return self.head(states[:, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--chrono", action="store_true", help="apply the fix that inspect prints")
    options = parser.parse_args()

    torch.manual_seed(0)
    model: nn.Module = Reader()
    if options.chrono:
        i, f, _, _ = model.rnn.bias_ih_l0.data.chunk(4)
        f.uniform_(1, LENGTH).log_()
        i.copy_(-f)
    rank = int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    draws = torch.Generator().manual_seed(rank)

    right = []
    for step in range(1, options.steps + 1):
        lines = torch.randint(CLASSES, WORDS, (BATCH, LENGTH), generator=draws)
        lines[:, 0] = torch.randint(CLASSES, (BATCH,), generator=draws)
        logits = model(lines)
        loss = nn.functional.cross_entropy(logits, lines[:, 0])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        right.append(logits.argmax(1) == lines[:, 0])
        if rank == 0 and (step % 100 == 0 or step == options.steps):
            accuracy = torch.cat(right[-20:]).float().mean()
            print(f"step {step:4}  loss {loss.item():.3f}  accuracy {accuracy:.0%}", flush=True)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()  # after `main`: torch can hang if DDP outlives this
