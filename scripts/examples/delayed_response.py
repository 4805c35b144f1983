"""An LSTM that learns a stream whose output follows its input 8 timesteps later.

The state is carried from window to window, and detached. It knows nothing of the sidecar.

python scripts/examples/delayed_response.py --window 4
"""

import argparse
import statistics

import torch
from torch import nn

DELAY, STREAMS = 8, 32


class Plant(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(1, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, x: torch.Tensor, state: tuple | None) -> tuple[torch.Tensor, tuple]:
        outputs, state = self.rnn(x, state)
        return self.head(outputs), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=4, help="timesteps between two detaches")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Plant()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    signal = torch.randn(DELAY + options.window * options.steps, STREAMS, 1)
    inputs, targets = signal[DELAY:].split(options.window), signal[:-DELAY].split(options.window)

    state, losses = None, []
    for x, y in zip(inputs, targets, strict=True):
        prediction, state = model(x, state)
        loss = nn.functional.mse_loss(prediction, y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state = tuple(part.detach() for part in state)
        losses.append(loss.item())
    print(f"final loss {statistics.fmean(losses[-20:]):.3f}, against 1 for a guess")


if __name__ == "__main__":
    main()
