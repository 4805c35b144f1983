"""Plain autograd on a hand-unrolled loop. It shares no code with the product."""

from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.hooks._base import private
from tests.mock_cuda import controls

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def close(actual, expected, tolerance=1e-9, what=""):
    """Relative to the largest element, as gradients come in any size."""
    assert actual.shape == expected.shape, what
    expected = expected.detach().double().cpu()
    limit = tolerance * max(expected.abs().max().item(), 1e-30)
    error = (actual.detach().double().cpu() - expected).abs().max().item()
    assert error <= limit, f"{what}: off by {error:.3g}, beyond {limit:.3g}"


@contextmanager
def no_waiting(device):
    """On a GPU, anything in here that makes the host wait raises."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Tape:
    """Notes the gradient of each named tensor, after `change(site, signal, t, grad)`."""

    def __init__(self, change=None):
        self.change, self.tensors, self.seen = change, defaultdict(dict), defaultdict(dict)
        self.listening = True

    def __call__(self, site, signal, t, tensor):
        tensor = tensor.clone() if tensor.requires_grad else tensor.clone().requires_grad_()

        def hook(grad):
            if self.listening:
                if self.change is not None and not signal.startswith(("param", "out.")):
                    grad = self.change(site, signal, t, grad)
                self.seen[site, signal][t] = grad.clone()
            return grad

        tensor.register_hook(hook)
        self.tensors[site, signal][t] = tensor
        return tensor

    def grads(self):
        return {key: self[key] for key in self.tensors if not key[1].startswith("out.")}

    def __getitem__(self, key):
        steps = sorted(self.tensors[key].items())
        return torch.stack([self.seen[key].get(t, torch.zeros_like(x)) for t, x in steps])


def step(mode, weights, x, state, note):
    """One timestep of any built-in. `note(signal, tensor)` marks each signal."""
    w = {name: note(f"param.{name}", weight) for name, weight in weights.items()}
    from_x = note("input", x) @ w["weight_ih"].T + w.get("bias_ih", 0)
    from_h = state[0] @ w["weight_hh"].T + w.get("bias_hh", 0)
    if mode == "LSTM":
        parts = zip("ifgo", (from_x + from_h).chunk(4, -1), strict=True)
        i, f, g, o = (note(f"gate.{name}", part) for name, part in parts)
        c = note("c", f.sigmoid() * state[1] + i.sigmoid() * g.tanh())
        h = o.sigmoid() * c.tanh()
        return note("h", h @ w["weight_hr"].T if "weight_hr" in w else h), c
    if mode == "GRU":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        r, z = note("gate.r", x_r + h_r).sigmoid(), note("gate.z", x_z + h_z).sigmoid()
        n = note("gate.n", x_n + r * h_n).tanh()
        return (note("h", (1 - z) * n + z * state[0]),)
    gate = note("gate.h", from_x + from_h)
    return (note("h", gate.relu() if mode == "RNN_RELU" else gate.tanh()),)


def weights_of(module, ending=""):
    found = {name: getattr(module, name + ending, None) for name in WEIGHTS}
    return {name: weight for name, weight in found.items() if weight is not None}


def unroll(rnn, x, tape, initial=None, lengths=None, dropout=None, site="rnn"):
    """What `rnn` returns for a time-major `x`. `dropout` has the masks between the layers."""
    steps, batch, _ = x.shape
    lengths = torch.tensor(lengths or [steps] * batch, device=x.device)
    sizes = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + (rnn.mode == "LSTM")]
    finals = []
    for layer in range(rnn.num_layers):
        if layer and dropout:
            x = x * dropout[layer - 1]
        halves = []
        for ending in [f"l{layer}", f"l{layer}_reverse"][: 1 + rnn.bidirectional]:
            name, weights = f"{site}.{ending}", weights_of(rnn, f"_{ending}")
            state = [x.new_zeros(batch, size) for size in sizes]
            state = state if initial is None else [given[len(finals)] for given in initial]
            outputs = [None] * steps
            for t in range(steps)[:: -1 if "reverse" in ending else 1]:
                present = (t < lengths)[:, None]
                new = step(rnn.mode, weights, x[t], state, lambda s, v: tape(name, s, t, v))  # noqa: B023
                state = [torch.where(present, a, b) for a, b in zip(new, state, strict=True)]
                outputs[t] = tape(name, "out.h", t, new[0]) * present
            finals.append([tape(name, f"out.final{k}", 0, part) for k, part in enumerate(state)])
            halves.append(torch.stack(outputs))
        x = torch.cat(halves, -1)
    return x, [torch.stack(states) for states in zip(*finals, strict=True)]


def reach(tape, site, lengths):
    """Each sample alone: what enters at its origin, carried back. Needs a retained graph."""
    names = [name for name in "hc" if (site, name) in tape.tensors]
    found = {name: torch.zeros_like(tape[site, name]) for name in names}
    tape.listening = False
    for b, length in enumerate(lengths):
        order = list(range(length))[:: 1 if site.endswith("reverse") else -1]
        entering = {t: [tape[site, "out.h"][t, b], 0] for t in order}
        for k in range(len(names)):
            entering[order[0]][k] = entering[order[0]][k] + tape[site, f"out.final{k}"][0, b]
        hit = [t for t in order if any((torch.as_tensor(g) != 0).any() for g in entering[t])]
        if not hit:
            continue
        order = order[order.index(hit[0]) :]
        pairs = zip(names, entering[hit[0]], strict=False)
        loss = sum((tape.tensors[site, name][hit[0]][b] * grad).sum() for name, grad in pairs)
        for name in names:
            states = [tape.tensors[site, name][t] for t in order]
            for back, grad in enumerate(torch.autograd.grad(loss, states, retain_graph=True)):
                found[name][back, b] = grad[b]
    return {(site, f"reach.{name}"): values for name, values in found.items()}


class Net(nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


def build(mode, inputs, hidden, **options):
    if mode.startswith("RNN"):
        return nn.RNN(inputs, hidden, nonlinearity=mode[4:].lower(), **options)
    return getattr(nn, mode)(inputs, hidden, **options)


def build_cell(mode, inputs, hidden, **options):
    if mode.startswith("RNN"):
        return nn.RNNCell(inputs, hidden, nonlinearity=mode[4:].lower(), **options)
    return getattr(nn, f"{mode}Cell")(inputs, hidden, **options)


MODES = ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]


@dataclass
class Case:
    """One form of a fused module, with its data and its loss."""

    mode: str = "LSTM"
    layers: int = 1
    both: bool = False
    bias: bool = True
    project: bool = False
    dropout: float = 0.0
    layout: str = "time"  # batch, unbatched, sorted or unsorted
    initial: bool = False
    loss: str = "all"  # one, finals or everything
    steps: int = 5

    def make(self, dtype=torch.float64, device="cpu"):
        torch.manual_seed(1)
        options = {"proj_size": 3} if self.project and self.mode == "LSTM" else {}
        options |= {"bias": self.bias, "bidirectional": self.both, "num_layers": self.layers}
        options |= {"dropout": self.dropout if self.layers > 1 else 0.0}
        rnn = build(self.mode, 2, 4, batch_first=self.layout == "batch", **options)
        self.net = Net(rnn=rnn).to(device, dtype)
        short = [max(1, self.steps - 2), self.steps, 1]
        self.lengths = {"unbatched": [self.steps], "unsorted": short}.get(self.layout)
        self.lengths = sorted(short)[::-1] if self.layout == "sorted" else self.lengths
        self.lengths = self.lengths or [self.steps] * 3
        batch, size, count = len(self.lengths), rnn.proj_size or 4, self.layers * (1 + self.both)

        def random(*shape):
            return torch.randn(shape).to(device, dtype)

        self.x = random(self.steps, batch, 2).requires_grad_()
        shapes = [(count, batch, size), (count, batch, 4)][: 1 + (self.mode == "LSTM")]
        self.state = [random(*shape).requires_grad_() for shape in shapes] if self.initial else None
        self.slopes = [random(self.steps, batch, size * (1 + self.both))]
        self.slopes += [random(*shape) for shape in shapes]
        return self

    def leaves(self):
        return [self.x, *(self.state or ()), *self.net.parameters()]

    def take_grads(self):
        grads = [leaf.grad for leaf in self.leaves()]
        for leaf in self.leaves():
            leaf.grad = None
        return grads

    def _loss(self, output, finals):
        parts = [(a * b).sum() for a, b in zip((output, *finals), self.slopes, strict=True)]
        if self.loss == "one":
            return (output * self.slopes[0])[self.steps // 2].sum()
        return sum({"all": parts[:1], "finals": parts[1:], "everything": parts}[self.loss])

    def _pack(self, x):
        return pack_padded_sequence(x, self.lengths, enforce_sorted=self.layout == "sorted")

    def fused_loss(self):
        x, state = self.x, self.state
        if self.layout == "unbatched":
            x, state = x[:, 0], state and [part[:, 0] for part in state]
        x = x.transpose(0, 1) if self.layout == "batch" else x
        x = self._pack(x) if self.layout.endswith("sorted") else x
        torch.manual_seed(2)
        output, finals = self.net.rnn(x, state and (tuple(state) if len(state) > 1 else state[0]))
        finals = finals if isinstance(finals, tuple) else (finals,)
        if isinstance(output, PackedSequence):
            output = pad_packed_sequence(output)[0]
        if self.layout == "unbatched":
            output, finals = output[:, None], [part[:, None] for part in finals]
        return self._loss(output.transpose(0, 1) if self.layout == "batch" else output, finals)

    def unrolled_loss(self, tape):
        torch.manual_seed(2)
        masks = []
        for k in range(self.layers - 1):
            ones = torch.ones_like(self.slopes[0])
            packed = self._pack(ones) if "sorted" in self.layout else None
            ones = ones if packed is None else packed.data
            if ones.is_cuda and self.dropout:
                drawn = controls.dropout.masks[k].view(ones.shape).to(ones)
            else:
                drawn = nn.functional.dropout(ones, self.dropout)
            if packed is not None:
                drawn = pad_packed_sequence(packed._replace(data=drawn))[0]
            masks.append(drawn)
        return self._loss(*unroll(self.net.rnn, self.x, tape, self.state, self.lengths, masks))


cases = st.builds(
    Case,
    mode=st.sampled_from(MODES),
    layers=st.integers(1, 3),
    both=st.booleans(),
    bias=st.booleans(),
    project=st.booleans(),
    dropout=st.sampled_from([0.0, 0.3]),
    layout=st.sampled_from(["time", "batch", "unbatched", "sorted", "unsorted"]),
    initial=st.booleans(),
    loss=st.sampled_from(["all", "one", "finals", "everything"]),
    steps=st.sampled_from([1, 2, 5]),
)


class AllOperations(TorchDispatchMode):
    """Unlike a script's dispatch mode, it is also shown the operations of the hooks."""

    def __enter__(self):
        self._showing = mock.patch.object(private, "_disable_current_modes", nullcontext)
        self._showing.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._showing.stop()
        return super().__exit__(*error)
