"""Trains a forecaster on shuffled series, of which one is all zeros. --drop leaves it out."""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, series: Tensor) -> Tensor:
        scaled = series / series.std(1, keepdim=True)
        return self.head(self.rnn(scaled)[0][:, -1])


def waves() -> Tensor:
    """2,400 sine waves of 21 readings. The sensor of row 1234 was off."""
    speed, phase = 0.2 + 0.2 * torch.rand(2400, 1), 6.28 * torch.rand(2400, 1)
    series = torch.sin(speed * torch.arange(21) + phase)[..., None]
    series[1234] = 0
    return series


def main() -> None:
    torch.manual_seed(0)
    series, model = waves(), Forecaster()
    if "--drop" in sys.argv:
        series = series[series.std((1, 2)) > 0]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for past, following in DataLoader(TensorDataset(series[:, :-1], series[:, -1]), 16, True):
        loss = nn.functional.mse_loss(model(past), following)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3g}")


if __name__ == "__main__":
    main()
