"""A recurrence written as a plain loop, which forecasts a wave. It knows nothing of the sidecar.

python scripts/examples/own_cell.py [--gain 4]
"""

import argparse

import torch
from torch import nn

HIDDEN, LENGTH, BATCH = 32, 60, 32


class Forecaster(nn.Module):
    def __init__(self, gain: float = 0.9) -> None:
        super().__init__()
        self.W = nn.Parameter(torch.randn(1, HIDDEN))
        self.U = nn.Parameter(nn.init.orthogonal_(torch.empty(HIDDEN, HIDDEN), gain))
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = x.new_zeros(x.shape[1], HIDDEN)
        for t in range(len(x)):
            h = torch.tanh(x[t] @ self.W + h @ self.U)
        return self.head(h)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gain", type=float, default=0.9, help="of the recurrent weights")
    torch.manual_seed(0)
    model = Forecaster(parser.parse_args().gain)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(100):
        phases = torch.arange(LENGTH + 5)[:, None] * (0.15 + 0.3 * torch.rand(BATCH))
        wave = torch.sin(phases + 6.3 * torch.rand(BATCH))[..., None]
        loss = nn.functional.mse_loss(model(wave[:LENGTH]), wave[-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
