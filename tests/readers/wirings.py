"""Small models that are wired wrongly, their corrected twins, and sound ones that look like them.

Each function returns a model, and a function that makes one step's loss.
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

T, B, D, H = 12, 6, 3, 8


def loss_of(output):
    return (output - torch.randn_like(output)).square().mean()


def fused(read, x=lambda: torch.randn(T, B, D), kind=nn.GRU, inputs=D, **options):
    """`read(output, final state)` gives what the loss sees."""
    rnn = kind(inputs, H, **options)
    return rnn, lambda: loss_of(read(*rnn(x())))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.new = nn.Linear(D + H, H), nn.Linear(D + H, H)

    def forward(self, x, h=None):
        h = x.new_zeros(len(x), H) if h is None else h
        both = torch.cat([x, h], 1)
        return torch.lerp(h, self.new(both).tanh(), self.gate(both).sigmoid())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(D, D)

    def forward(self, x, mask=None):
        return self.linear(x).relu()


class Dynamics(nn.Module):
    """Predicts the next state from the true one."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(D + H, H)

    def forward(self, action, state):
        return self.linear(torch.cat([action, state], 1))


class Neuron(nn.Module):
    """Keeps its membrane, and returns only spikes."""

    def __init__(self):
        super().__init__()
        self.linear, self.v = nn.Linear(D, H), 0

    def forward(self, x):
        self.v = 0.98 * self.v + 0.02 * self.linear(x)
        return self.v.sigmoid()


class StateFirstCell(Gated):
    def forward(self, h, x):
        return super().forward(x, h)


class Unrolled(nn.Module):
    """Runs through a whole sequence with bare weights, and may be given a first state."""

    def __init__(self):
        super().__init__()
        self.w, self.u = nn.Parameter(torch.randn(D, H)), nn.Parameter(torch.randn(H, H) / H)

    def forward(self, xs, h=None):
        h, states = xs.new_zeros(H) if h is None else h, []
        for x in xs:
            states.append(h := torch.tanh(x @ self.w + h @ self.u))
        return torch.stack(states), h


def looped(cell, update, steps=T, read=lambda states: states, x=None):
    """`update(cell, x, h, t)` is the next state. Each timestep has an encoder and a readout."""
    model = nn.ModuleDict({"encoder": Encoder(), "cell": cell, "out": nn.Linear(H, 2)})

    def loss():
        h, outputs = torch.zeros(B, H), []
        for t, row in enumerate(torch.randn(steps, B, D) if x is None else x()):
            h = update(cell, model.encoder(row), h, t)
            outputs.append(model.out(h))
        return loss_of(read(torch.stack(outputs)))

    return model, loss


def recurring(cell, **options):
    """A loop that hands its state on as it should."""
    return looped(cell, lambda cell, x, h, t: cell(x, h), **options)


def stepped(x, read):
    """A fused stack, called on one timestep at a time."""
    rnn = nn.LSTM(D, H, 2)

    def loss():
        state, outputs = None, []
        for row in x():
            output, state = rnn(row[None], state)
            outputs.append(output)
        return loss_of(read(torch.cat(outputs)))

    return rnn, loss


def stacked_cells(hands_on=True, x=lambda: torch.randn(T, B, D), read=lambda states: states):
    """Two cells. The lower one is always given its state."""
    model = nn.ModuleDict({"lower": nn.LSTMCell(D, H), "cell": nn.GRUCell(H, H)})

    def loss():
        lower, upper, outputs = None, None, []
        for row in x():
            lower = model.lower(row, lower)
            upper = model.cell(lower[0], upper if hands_on else None)
            outputs.append(upper)
        return loss_of(read(torch.stack(outputs)))

    return model, loss


def classifier(hands_on):
    """Only the last call's output is used, so no gradient comes to the others by the loss."""
    cell = Gated()

    def loss():
        h = None
        for row in time_first():
            h = cell(row, h if hands_on else None)
        return loss_of(h)

    return cell, loss


def backwards(at):
    """A cell that runs from the end, with its states put back in the order of the inputs."""
    cell = nn.GRUCell(D, H)

    def loss():
        states = [None]
        for row in time_first().flip(0):
            states.insert(0, cell(row, states[0]))
        return loss_of(states[:-1][at])

    return cell, loss


def each_alone(module, x):
    """Five sequences in a step, each of which starts with no state."""
    return module, lambda: sum(loss_of(module(x())[1]) for _ in range(5))


def candidates():
    """Tries several actions from one state."""
    dynamics = Dynamics()

    def loss():
        state = torch.randn(B, H)
        return sum(loss_of(dynamics(action, state)) for action in torch.randn(6, B, D))

    return dynamics, loss


def discounted():
    """A linear loss gives all samples one gradient, as a mean over them does."""
    rnn = nn.GRU(D, H)
    return rnn, lambda: rnn(torch.randn(T, B, D))[0].mean((1, 2)) @ 0.9 ** torch.arange(T)


def identical():
    """So do samples that are all the same."""
    rnn = nn.GRU(D, H)

    def loss():
        output, _ = rnn(torch.randn(T, 1, D).expand(T, B, D))
        return (output - torch.randn(T, 1, H)).square().mean()

    return rnn, loss


def embedded(read, side="right"):
    """Tokens whose padding has an embedding like any other, under dropout."""
    model = nn.ModuleDict({"embed": nn.Embedding(50, 96), "rnn": nn.GRU(96, H, batch_first=True)})

    def loss():
        tokens = torch.randint(1, 50, (B, LONG)) * (torch.arange(LONG) < LENGTHS[:, None])
        if side == "left":
            tokens = tokens.flip(1)
        return loss_of(read(*model.rnn(nn.functional.dropout(model.embed(tokens) / 4, 0.3))))

    return model, loss


def neuron():
    cell = Neuron()

    def update(cell, x, h, t):
        if t == 0:
            cell.v = 0
        return cell(x)

    return looped(cell, update)


def stateful(kind, detach, updates=True):
    """Its loss must be backpropagated with retain_graph."""
    rnn, state = kind(D, H), [None]

    def loss():
        for weight in rnn.parameters():
            if updates and weight.grad is not None:
                weight.data -= 0.1 * weight.grad
        if detach and state[0] is not None:
            state[0] = state[0].detach()
        if kind is nn.GRU:
            output, state[0] = rnn(torch.randn(T, B, D), state[0])
            return loss_of(output)
        for row in torch.randn(T, B, D):
            state[0] = rnn(row, state[0])
        return loss_of(state[0])

    return rnn, loss


LENGTHS = torch.tensor([4, 9, 3, 7, 5, 8])
LONG = 60


def padded(steps=LONG, lengths=LENGTHS):
    return torch.randn(steps, B, D) * (torch.arange(steps)[:, None] < lengths)[..., None]


def packed():
    return pack_padded_sequence(padded(), LENGTHS, enforce_sorted=False)


def remembering():
    """Padded, and read at the end, but with a gate that keeps the state."""
    rnn, loss = fused(lambda y, h: h, padded)
    rnn.bias_hh_l0.data[H : 2 * H] = 8
    return rnn, loss


def one_hot():
    tokens = torch.randint(1, 300, (LONG, B)) * (torch.arange(LONG)[:, None] < LENGTHS)
    return nn.functional.one_hot(299 - tokens, 300).float()


def held():
    """Each sample's last reading stays on until the end."""
    x = torch.randn(LONG, B, D)
    return torch.where((torch.arange(LONG)[:, None] < LENGTHS)[..., None], x, x[-1])


def masked_mean(y, h):
    return (y * (torch.arange(LONG)[:, None] < LENGTHS)[..., None]).sum(0) / LENGTHS[:, None]


def time_first():
    return torch.randn(T, B, D)


def square():
    return torch.randn(T, T, D)


def last(states):
    return states[-1]


def masked(cell, x, h, t):
    return torch.where((t < LENGTHS + 3)[:, None], cell(x, h), h)


def batch_first():
    return torch.randn(B, T, D)


def last_sample():
    return (torch.arange(B) == B - 1)[:, None]


SICK = {
    "state_not_passed": {
        "none": lambda: looped(Gated(), lambda cell, x, h, t: cell(x)),
        "custom detached": lambda: looped(Gated(), lambda cell, x, h, t: cell(x, h.detach())),
        "detached": lambda: looped(nn.GRUCell(D, H), lambda cell, x, h, t: cell(x, h.data)),
        "zeros": lambda: looped(Gated(), lambda cell, x, h, t: cell(x, h=torch.zeros(B, H))),
        "state first": lambda: looped(StateFirstCell(), lambda cell, x, h, t: cell(None, x)),
        "classifier": lambda: classifier(hands_on=False),
        "upper cell": lambda: stacked_cells(hands_on=False),
        "stepped": lambda: looped(nn.LSTM(D, H, 2), lambda cell, x, h, t: cell(x[None])[0][0]),
    },
    "state_not_detached": {
        "fused": lambda: stateful(nn.GRU, detach=False),
        "cell": lambda: stateful(nn.GRUCell, detach=False),
    },
    "axes_swapped": {
        "lacks batch_first": lambda: fused(lambda y, h: y[:, -1], batch_first, num_layers=2),
        "has it": lambda: fused(lambda y, h: y.tanh()[-1:], batch_first=True, bidirectional=True),
        "pooled": lambda: fused(lambda y, h: y.mean(1), batch_first),
        "square": lambda: fused(lambda y, h: y[:, -1, :], square, nn.RNN),
        "stacked cells": lambda: stacked_cells(read=lambda y: y[:, -1]),
        "forecast": lambda: fused(lambda y, h: y[:, -3:], batch_first),
        "maximum": lambda: fused(lambda y, h: y.max(1).values, batch_first),
        "gathered": lambda: fused(lambda y, h: y[range(B), LENGTHS - 1], batch_first),
        "loop": lambda: recurring(Gated(), read=lambda y: y[:, -1]),
        "stepped": lambda: stepped(time_first, lambda y: y[:, -1]),
    },
    "reverse_unused": {
        "last row": lambda: fused(lambda y, h: y[-1], bidirectional=True, num_layers=2),
        "first row": lambda: fused(lambda y, h: y[0], bidirectional=True),
        "loop": lambda: backwards(at=-1),
        "own last row": lambda: fused(
            lambda y, h: y[LENGTHS - 1, range(B)], padded, bidirectional=True
        ),
    },
    "padding": {
        "final state": lambda: fused(lambda y, h: h[0][-1], padded, nn.LSTM, num_layers=2),
        "unpacked": lambda: fused(lambda y, h: pad_packed_sequence(y)[0][-1], packed),
        "loop": lambda: recurring(nn.GRUCell(D, H), read=last, x=padded),
        "custom cell": lambda: recurring(Gated(), read=last, x=padded),
        "stepped": lambda: stepped(padded, last),
        "stacked cells": lambda: stacked_cells(x=lambda: padded(30), read=last),
        "dropout": lambda: embedded(lambda y, h: y[:, -1]),
        "one-hot": lambda: fused(lambda y, h: h, one_hot, inputs=300),
    },
}

SOUND = {
    "custom cell": lambda: recurring(Gated()),
    "state first": lambda: looped(StateFirstCell(), lambda cell, x, h, t: cell(h, x)),
    "stacked cells": lambda: stacked_cells(hands_on=True),
    "stepped": lambda: stepped(time_first, last),
    "gathered in a loop": lambda: recurring(
        Gated(), read=lambda y: y[LENGTHS - 1, range(B)], x=padded
    ),
    "masked cell": lambda: looped(nn.GRUCell(D, H), masked, read=lambda y: y[-1]),
    "teacher forcing": lambda: looped(Dynamics(), lambda f, x, h, t: f(x, torch.randn(B, H))),
    "classifier": lambda: classifier(hands_on=True),
    "backwards": lambda: backwards(at=0),
    "candidates": candidates,
    "sentences": lambda: each_alone(nn.GRU(D, H), time_first),
    "own sentences": lambda: each_alone(Unrolled(), time_first),
    "own unbatched sentences": lambda: each_alone(Unrolled(), lambda: torch.randn(T, D)),
    "square": lambda: fused(lambda y, h: y[-1], square),
    "maximum over time": lambda: fused(lambda y, h: y.max(0).values),
    "discounted": discounted,
    "identical": identical,
    "masked mean": lambda: fused(masked_mean, padded, bidirectional=True),
    "left padding": lambda: embedded(lambda y, h: h, side="left"),
    "held": lambda: fused(lambda y, h: h, held),
    "stateful": lambda: stateful(nn.GRU, detach=True),
    "batch_first": lambda: fused(lambda y, h: y[:, -1], batch_first, batch_first=True),
    "mean over time": lambda: fused(lambda y, h: y.mean(0)),
    "one sample's mask": lambda: fused(lambda y, h: y * last_sample()),
    "tagger": lambda: fused(lambda y, h: y, padded, bidirectional=True),
    "both ends": lambda: fused(lambda y, h: h[-2:], bidirectional=True, num_layers=2),
    "packed": lambda: fused(lambda y, h: h, packed, bidirectional=True),
    "gathered": lambda: fused(lambda y, h: y[LENGTHS - 1, range(B)], padded),
    "a little padding": lambda: fused(lambda y, h: h, lambda: padded(10)),
    "fixed delay": lambda: fused(lambda y, h: h, lambda: padded(lengths=torch.full((B,), 5))),
    "constant input": lambda: fused(lambda y, h: h, lambda: torch.randn(B, D).expand(LONG, B, D)),
    "remembers": remembering,
}

EPISODE = {"episode": lambda: stateful(nn.GRUCell, detach=False, updates=False)}

BYPASSED = {
    "neuron": neuron,
    "leak": lambda: looped(nn.Linear(H, H), lambda f, x, h, t: 0.99 * h + f(h).tanh() + x[:, :1]),
    "zoneout": lambda: looped(nn.GRUCell(D, H), lambda f, x, h, t: 0.9 * h + 0.1 * f(x, h)),
}
