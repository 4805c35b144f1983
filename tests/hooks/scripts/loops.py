"""Trains a light GRU with a hand-written loop, and saves what `retain_grad` gives.

loops.py FILE [BOUND]: with a bound, hooks in the loop clamp each state's gradient.
"""

import sys

import torch
from torch import nn

STEPS, BAD = 24, 17


class LightGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u = nn.Linear(3, 16), nn.Linear(8, 16, bias=False)
        nn.init.constant_(self.w.bias[8:], 5.0)

    def forward(self, x):
        h, self.states = x.new_zeros(x.shape[1], 8), []
        for row in self.w(x):
            a, z = (row + self.u(h)).chunk(2, 1)
            h = z.sigmoid() * h + (1 - z.sigmoid()) * a.relu()
            if len(sys.argv) > 2:
                h.register_hook(lambda grad: grad.clamp(-float(sys.argv[2]), float(sys.argv[2])))
            h.retain_grad()
            self.states.append(h)
        return h


def main():
    torch.manual_seed(0)
    model, gradients = nn.ModuleDict({"rnn": LightGRU()}).double(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(STEPS):
        x = torch.randn(30, 4, 3, dtype=torch.float64)
        if step == BAD:
            x[11, 2, 0] = torch.nan
        optimizer.zero_grad()
        loss = model.rnn(x).sum()
        loss.backward()
        if loss.isfinite():
            optimizer.step()
        gradients.append(torch.stack([state.grad for state in model.rnn.states]))
    torch.save({"gradients": gradients, "weights": model.state_dict()}, sys.argv[1])


if __name__ == "__main__":
    main()
