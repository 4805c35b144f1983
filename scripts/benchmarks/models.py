"""The models of the training benchmark. Each is made from (inputs, hidden), and takes [T, B, I]."""

import types

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Fused(nn.Module):
    def __init__(
        self, inputs: int, hidden: int, kind: type[nn.RNNBase] = nn.LSTM, **options: float
    ) -> None:
        super().__init__()
        self.rnn = kind(inputs, hidden, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class SideBySide(nn.Module):
    def __init__(self, inputs: int, hidden: int, count: int = 200) -> None:
        super().__init__()
        self.rnns = nn.ModuleList(nn.LSTM(inputs, hidden) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        return sum(rnn(x)[0] for rnn in self.rnns)


class CellLoop(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.rnn = nn.LSTMCell(inputs, hidden)

    def forward(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for x_t in x:
            state = self.rnn(x_t, state)
            outputs.append(state[0])
        return torch.stack(outputs)


class Checkpointed(CellLoop):
    """A cell loop in checkpointed segments of 25 timesteps."""

    def segment(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        for x_t in x:
            state = self.rnn(x_t, state or None)
        return state

    def forward(self, x: Tensor) -> Tensor:
        state = ()
        for part in x.split(25):
            state = checkpoint(self.segment, part, *state, use_reentrant=False)
        return state[0]


class Unrolled(CellLoop):
    """What one does without this package: unroll the LSTM, and retain each state's gradient."""

    def forward(self, x: Tensor) -> Tensor:
        state, self.states = None, []
        for x_t in x:
            state = self.rnn(x_t, state)
            for part in state:
                part.retain_grad()
            self.states += state
        return torch.stack(self.states[::2])

    def norms(self) -> list[float]:
        # CUDA's fused cell makes h and c in one node, so the last c gets no gradient.
        grads = [state.grad for state in self.states if state.grad is not None]
        return torch.stack([grad.norm() for grad in grads]).tolist()


class HandWritten(nn.Module):
    """An LSTM with no cell module."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, 4 * hidden) / inputs**0.5)
        self.u = nn.Parameter(torch.randn(hidden, 4 * hidden) / hidden**0.5)
        self.b = nn.Parameter(torch.zeros(4 * hidden))

    def forward(self, x: Tensor) -> Tensor:
        h, c = x.new_zeros(2, x.shape[1], len(self.u))
        outputs = []
        for x_t in x:
            i, f, g, o = (x_t @ self.w + h @ self.u + self.b).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs)


def never_seen(inputs: int, hidden: int) -> nn.Module:
    """A `HandWritten` whose code is new to the process, so that its loop must be discovered."""
    forward = types.FunctionType(HandWritten.forward.__code__.replace(), globals())
    return type("HandWritten", (HandWritten,), {"forward": forward})(inputs, hidden)


class Layers(nn.Module):
    """A loop over layers, and no recurrence."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, hidden) for size in (inputs, *[hidden] * 5))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        return x


class Scan(nn.Module):
    """h[t] = a h[t - 1] + x[t], by doubling."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.full((hidden,), 0.9))

    def forward(self, x: Tensor) -> Tensor:
        span = 1
        while span < len(x):
            x = torch.cat((x[:span], x[span:] + self.a**span * x[:-span]))
            span *= 2
        return x


def scan(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), Scan(hidden), nn.Linear(hidden, hidden))
