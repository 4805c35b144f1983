"""Trains a forecaster on series of which one has a gap. With --fill, gaps are filled first."""

import sys

import torch
from torch import Tensor, nn


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.rnn(series)[0])


def batch(step: int) -> Tensor:
    """16 sine waves of 31 readings. A sensor drops one reading in batch 137."""
    speed, phase = 0.2 + 0.2 * torch.rand(16, 1), 6.28 * torch.rand(16, 1)
    series = torch.sin(speed * torch.arange(31) + phase)[..., None]
    if step == 137:
        series[5, 12] = torch.nan
    return series


def main() -> None:
    torch.manual_seed(0)
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(150):
        series = batch(step)
        if "--fill" in sys.argv:
            series = series.nan_to_num(0.0)
        loss = (model(series[:, :-1]) - series[:, 1:]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3g}")


if __name__ == "__main__":
    main()
