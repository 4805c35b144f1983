"""Models with hand-written loops. Each calls `keep` on its states, which is the oracle's hook."""

import functools
import itertools
import threading
from collections import defaultdict, namedtuple
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

T, B, D, H = 26, 3, 5, 8
RECURRENT, NOT_RECURRENT = {}, {}
WATCHERS = []


def keep(signal, tensor, loop="model.loop0"):
    for oracle in WATCHERS:
        oracle(loop, f"state.{signal}", tensor)
    return tensor


@contextmanager
def oracle(change=lambda grad: grad):
    """Gives, by site and signal, what `register_hook` sees at each timestep."""
    rows = defaultdict(list)

    def hook_up(site, signal, tensor):
        found, t = rows[site, signal], len(rows[site, signal])
        found.append(torch.zeros_like(tensor))

        def hook(grad):
            found[t] = change(grad).clone()
            return found[t].clone()

        tensor.register_hook(hook)

    WATCHERS.append(hook_up)
    try:
        yield rows
    finally:
        WATCHERS.pop()


def build(cls):
    """A model in float64, and a function that runs one forward and backward pass."""
    torch.manual_seed(0)
    model, x = cls().double(), torch.randn(T, B, D, dtype=torch.float64)

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        (model(x) - 1).square().sum().backward()
        return [each.grad for each in model.parameters()]

    return model, step


def recurrent(cls):
    RECURRENT[cls.__name__] = cls
    return cls


def not_recurrent(cls):
    NOT_RECURRENT[cls.__name__] = cls
    return cls


def weight(*shape):
    return nn.Parameter(torch.randn(*shape) / shape[-2] ** 0.5)


def zeros(x):
    return x.new_zeros(B, H)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.U = weight(D, H), weight(H, H)

    def cell(self, h, row):
        return torch.tanh(row @ self.W + h @ self.U)


@recurrent
class Elman(Plain):
    def forward(self, x):
        h = zeros(x)
        for row in x:
            h = keep("h", self.cell(h, row))
        return h


@recurrent
class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.U = weight(D, 4 * H), weight(H, 4 * H)

    def forward(self, x):
        h, c, outputs = zeros(x), zeros(x), []
        for t in range(len(x)):
            i, f, g, o = (x[t] @ self.W + h @ self.U).chunk(4, 1)
            c = keep("c", f.sigmoid() * c + i.sigmoid() * g.tanh())
            h = keep("h", o.sigmoid() * c.tanh())
            outputs.append(h.unsqueeze(0))
        return torch.cat(outputs)


@recurrent
class AroundLinears(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.new, self.head = nn.Linear(D + H, H), nn.Linear(D + H, H), nn.Linear(H, 2)

    def forward(self, x):
        h, loss = zeros(x), 0
        for row in x.unbind():
            both = torch.cat([row, h], 1)
            z = self.gate(both).sigmoid()
            h = keep("h", z * h + (1 - z) * self.new(both).tanh())
            loss += self.head(h).square().mean()
        return loss


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.W = nn.ParameterList(weight(size, H) for size in (D, H, H))
        self.U = nn.ParameterList(weight(H, H) for _ in range(3))


@recurrent
class LayersInTime(Layers):
    def forward(self, x):
        hs, outputs = [zeros(x) for _ in range(3)], x.new_zeros(0, H)
        for row in x:
            for k in range(3):
                row = hs[k] = keep(f"hs.{k}", torch.tanh(row @ self.W[k] + hs[k] @ self.U[k]))
            outputs = torch.cat([outputs, row])
        return outputs


@recurrent
class TimeInLayers(Layers):
    def forward(self, x):
        for k, (W, U) in enumerate(zip(self.W, self.U, strict=True)):
            h, outputs = zeros(x), []
            for row in x:
                h = keep("h", torch.tanh(row @ W + h @ U), f"model.loop{k}")
                outputs.append(h)
            x = torch.stack(outputs)
        return x


@recurrent
class LayersInOneTensor(Layers):
    def forward(self, x):
        hs, total = x.new_zeros(3, B, H), 0
        for row in x:
            for k in range(3):
                row = torch.tanh(row @ self.W[k] + hs[k].clone() @ self.U[k])
                hs[k] = keep(f"hs.{k}", row)
            total = total + row
        return total


@recurrent
class OnSelf(Plain):
    def advance(self, row):
        self.h = keep("h", self.cell(self.h, row))

    def forward(self, x):
        self.h = zeros(x)
        for row in x:
            self.advance(row)
        return self.h


class Neuron(nn.Module):
    def forward(self, current):
        self.v = keep("layers.0.v", 0.9 * self.v + current)
        return torch.sigmoid(4 * self.v)


@recurrent
class InSubmodule(Plain):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Neuron())

    def forward(self, x):
        self.layers[0].v = 0
        return torch.stack([self.layers(row @ self.W) @ self.U for row in x])


@recurrent
class CopiedToBuffer(Plain):
    def forward(self, x):
        h, out = zeros(x), x.new_zeros(T, B, H)
        for t in range(T):
            out[t] = h = keep("h", self.cell(h, x[t]))
        return out


@recurrent
class Buffer(Plain):
    def forward(self, x):
        out = x.new_zeros(T + 1, B, H)
        for t in range(T):
            out[t + 1] = keep("out", self.cell(out[t].clone(), x[t]))
        return out


@recurrent
class Patched(Plain):
    def forward(self, x):
        h = zeros(x)
        for row in x:
            h = 2 * self.cell(h, row)
            h[:, 0] = h[:, 1] / 2
            keep("h", h)
        return h


@recurrent
class Appended(Plain):
    def forward(self, x):
        hs = [zeros(x)]
        for row in x:
            hs.append(keep("hs", self.cell(hs[-1], row)))
        return torch.stack(hs)


@recurrent
class ByCounter(Plain):
    def forward(self, x):
        hs = [zeros(x)] * 50
        for t in range(T):
            hs[t + 1] = keep("hs", self.cell(hs[t], x[t]))
        return hs[T]


@recurrent
class Dilated(Plain):
    def forward(self, x):
        hs = dict.fromkeys(range(-5, 0), zeros(x))
        for t in range(T):
            hs[t] = keep("hs", self.cell(hs[t - 5], x[t]))
        return sum(hs.values())


@recurrent
class InPlace(Plain):
    def forward(self, x):
        z = x[0] @ self.W
        for _ in range(T):
            z *= 1 + self.U[0] / 10
            keep("z", z)
        return z


@recurrent
class While(Plain):
    def forward(self, x):
        h, t = zeros(x), 0
        while t < T and h.abs().sum() >= 0:
            t += 1
            if t % 4 == 0:
                continue
            is_on = torch.arange(B)[:, None] * 2 + t < T
            h = keep("h", torch.where(is_on, self.cell(h, x[t - 1]), h))
        return h


@recurrent
class BreakAndTry(Plain):
    def forward(self, x):
        h, rows = zeros(x), iter(x)
        while True:
            try:
                row = next(rows)
            except StopIteration:
                break
            with suppress(ValueError):
                if row[0, 0] > 1:
                    raise ValueError
                h = keep("h", self.cell(h, row))
        h = h * 2
        return h


@recurrent
class EarlyReturn(Plain):
    def forward(self, x):
        h = zeros(x)
        for t in itertools.count():
            h = keep("h", self.cell(h, x[t]))
            if t == 9:
                return 2 * h


@recurrent
class FirstIsSpecial(Plain):
    def forward(self, x):
        h = None
        for t in range(T):
            if t == 0:  # noqa: SIM108
                new = x[t] @ self.W
            else:
                new = self.cell(h, x[t])
            h = keep("h", new)
        return h


@recurrent
class OneLine(Plain):
    def forward(self, x):
        h = x[0] @ self.W
        for row in x: h = keep("h", self.cell(h, row))  # fmt: skip  # noqa: E701
        return h


@recurrent
class Comprehension(Plain):
    def forward(self, x):
        h = x[0] @ self.W
        h = torch.stack([h := keep("h", self.cell(h, row)) for row in x])
        return h


@recurrent
class Generator(Plain):
    def states(self, x):
        h = zeros(x)
        for row in itertools.cycle(x):
            h = keep("h", self.cell(h, row))
            yield h

    def forward(self, x):
        return sum(h * k for k, h in zip(range(12), self.states(x), strict=False))


@recurrent
class Reduce(Plain):
    def forward(self, x):
        return functools.reduce(lambda h, row: keep("h", self.cell(h, row)), x, zeros(x))


@recurrent
class Accumulate(Plain):
    def advance(self, h, row):
        return keep("h", self.cell(h, row))

    def forward(self, x):
        return torch.stack(list(itertools.accumulate(x, self.advance, initial=zeros(x))))


@recurrent
class Closure(Plain):
    def forward(self, x):
        h = zeros(x)

        def advance(row):
            nonlocal h
            h = keep("h", self.cell(h, row))

        for row in x:
            advance(row)
        return h


def scan(function, carry, xs):
    for row in xs:
        carry = function(carry, row)
    return carry


@recurrent
class TupleInHelper(Plain):
    def forward(self, x):
        def advance(state, row):
            v = keep("carry.1", 0.9 * state[1] + row @ self.W + state[0] @ self.U)
            return keep("carry.0", v.tanh()), v

        return scan(advance, (zeros(x), zeros(x)), x)[0]


Pair = namedtuple("Pair", "h v")


@dataclass(slots=True)
class Memory:
    pair: Pair


@recurrent
class Dataclass(Plain):
    def forward(self, x):
        m = Memory(Pair(zeros(x), zeros(x)))
        for row in x:
            v = keep("m.pair.v", 0.5 * m.pair.v + self.cell(m.pair.h, row))
            m = Memory(Pair(keep("m.pair.h", v.sin()), v))
        return m.pair.h


@recurrent
class Bidirectional(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.U = weight(D, H), weight(2, H, H)

    def run(self, x, k, order):
        h, outputs = zeros(x), [None] * T
        for t in order:
            outputs[t] = h = keep("h", torch.tanh(x[t] @ self.W + h @ self.U[k]), f"model.loop{k}")
        return torch.stack(outputs)

    def forward(self, x):
        return self.run(x, 0, range(T)) * self.run(x, 1, reversed(range(T)))


@recurrent
class WorldModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.cell, self.post = nn.Linear(4, H), nn.GRUCell(H, H), nn.Linear(H + D, 8)

    def forward(self, x):
        state, kl = {"deter": zeros(x), "stoch": x.new_zeros(B, 4)}, 0.0
        for row in x:
            deter = keep("state.deter", self.cell(self.enter(state["stoch"]), state["deter"]))
            mean, spread = self.post(torch.cat([deter, row], -1)).chunk(2, -1)
            belief = torch.distributions.Normal(mean, F.softplus(spread) + 0.1)
            state = {"deter": deter, "stoch": keep("state.stoch", belief.rsample())}
            kl = kl + belief.entropy().mean()
        return kl + state["stoch"]


@recurrent
class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(D, 3 * H)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        S, ys = x.new_zeros(B, H, H), []
        for t in range(T):
            S = keep("S", S + k[t, :, :, None] * v[t, :, None, :])
            ys.append(q[t, :, None] @ S)
        return torch.cat(ys, 1) / T


@recurrent
class Chunks(Plain):
    def run(self, h, chunk):
        outputs = []
        for row in chunk:
            h = keep("h", self.cell(h, row))
            outputs.append(h)
        return torch.stack(outputs)

    def forward(self, x):
        h, total = zeros(x), 0
        for chunk in x.split(5):  # the last has one timestep
            outputs = self.run(h, chunk)
            h, total = outputs[-1], total + outputs.sum()
        return total


@recurrent
class NestedChunks(Plain):
    def forward(self, x):
        h = zeros(x)
        for start in range(0, T, 4):
            for row in x[start : start + 4]:
                h = keep("h", self.cell(h, row))
        return h


@recurrent
class CheckpointedChunks(Plain):
    def run(self, h, chunk):
        for row in chunk:
            h = keep("h", self.cell(h, row)) if not in_backward() else self.cell(h, row)
        return h

    def forward(self, x):
        h = zeros(x)
        for chunk in x.split(6):
            h = checkpoint(self.run, h, chunk, use_reentrant=False)
        return h


def in_backward():
    return torch._C._current_graph_task_id() != -1


@recurrent
class BurnIn(Plain):
    def forward(self, x):
        h, outputs = zeros(x), []
        for t in range(T):
            h = keep("h", self.cell(h.detach() if t < 22 else h, x[t]))
            outputs.append(h)
        return torch.stack(outputs)


class Scan(nn.Module):
    def forward(self, u, name):
        h, outputs = 0, []
        for row in u:
            h = keep("h", 0.8 * h + row, name)
            outputs.append(h)
        return torch.stack(outputs)


@recurrent
class WithoutWeights(Plain):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scan(), Scan()

    def forward(self, x):
        return self.second(self.first(x @ self.W, "first.loop0") @ self.U, "second.loop0")


@not_recurrent
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(D, D) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


@not_recurrent
class FrozenStack(Stack):
    def __init__(self):
        super().__init__()
        self.layers.requires_grad_(False)
        self.prompt = weight(1, D)

    def forward(self, x):
        return super().forward(x + self.prompt)


@not_recurrent
class CheckpointedStack(FrozenStack):
    def forward(self, x):
        x = x + self.prompt
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return x


@not_recurrent
class MixedStack(Stack):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(D, D), nn.ReLU(), nn.Dropout(), nn.Tanh(), nn.ELU()])


@not_recurrent
class StackedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.W = weight(6, D, D)

    def forward(self, x):
        for k in range(6):
            x = (x @ self.W[k]).tanh()
        return x


@not_recurrent
class Accumulators(Plain):
    def forward(self, x):
        loss, joined, out, best = 0, x.new_zeros(0, H), x.new_zeros(T, B, H), zeros(x)
        for t in range(T):
            y = x[t] @ self.W
            loss += y.mean()
            joined, best = torch.cat([joined, y]), torch.maximum(best, y)
            out[t] = y
        return loss + joined.mean() + out.mean() + best.mean()


@not_recurrent
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(D, 1, 8) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def busy_in_python():
    return sum(k for k in range(20_000))


@recurrent
class AfterPlainPython(Plain):
    def run(self, x):
        h = zeros(x)
        for row in x:
            h = keep("h", self.cell(h, row))
        return h

    def forward(self, x):
        with torch.no_grad():
            busy_in_python()
        return self.run(x)


@recurrent
class BesideAnotherThread(Plain):
    def forward(self, x):
        h = zeros(x)
        for t, row in enumerate(x):
            h = keep("h", self.cell(h, row))
            if t == T - 3:
                thread = threading.Thread(target=torch.ones((), requires_grad=True).exp().backward)
                thread.start()
                thread.join()
        return h
