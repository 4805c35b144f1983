"""A character-level LSTM on Python's own documentation. It knows nothing of the sidecar.

torchrun --nproc-per-node 2 scripts/examples/char_lstm.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class CharLSTM(nn.Module):
    def __init__(self, alphabet: int, hidden: int = 96) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, 32)
        self.rnn = nn.LSTM(32, hidden, num_layers=2, batch_first=True)
        self.head = nn.Linear(hidden, alphabet)

    def forward(self, characters: torch.Tensor) -> torch.Tensor:
        states, _ = self.rnn(self.embed(characters))
        return self.head(states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--length", type=int, default=96, help="characters in a sample")
    parser.add_argument("--batch", type=int, default=16, help="samples on each rank")
    options = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    codes = torch.tensor([alphabet[character] for character in text])
    windows = codes.unfold(0, options.length + 1, 1)

    torch.manual_seed(0)
    model: nn.Module = CharLSTM(len(alphabet))
    rank = int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    draws = torch.Generator().manual_seed(rank)

    for step in range(options.steps):
        batch = windows[torch.randint(len(windows), (options.batch,), generator=draws)]
        logits = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % 50 == 0 or step == options.steps - 1):
            print(f"step {step:3}  loss {loss.item():.2f}", flush=True)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()  # after `main`: torch can hang if DDP outlives this
