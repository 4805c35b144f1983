"""Ordinary ways to train. Each function takes a `Size`, and returns what the script would see.

Run as a script, it prints a digest of each pattern's result, and of the generators after it.
"""

import copy
import functools
import gc
import hashlib
import importlib
import inspect
import itertools
import json
import random
import sys
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode


class Size(NamedTuple):
    length: int = 6
    batch: int = 4
    modules: int = 1
    steps: int = 3


SIZES = {
    "usual": Size(steps=11),
    "long and wide": Size(length=60, batch=40, steps=2),
    "deep": Size(length=4, modules=10, steps=2),
}
PATTERNS = {}


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x, h=None, *, gain=1.0):
        h = torch.zeros_like(x) if h is None else h
        return torch.tanh(self.fc(torch.cat((x, h), -1))) * gain


class Steps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs, mask=None):
        state, outputs = None, []
        for x in xs:
            state = self.cell(x, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs) if mask is None else torch.stack(outputs) * mask


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(4))

    def forward(self, xs):
        h, outputs = torch.zeros_like(xs[0]), []
        for x in xs:
            h = self.decay * h + x
            outputs.append(h)
        return torch.stack(outputs)


class Whole(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(4, 4, **options)

    def forward(self, xs):
        return self.rnn(xs)[0][..., :4]


LAYERS = {
    "lstm": lambda: Whole(nn.LSTM, num_layers=3, dropout=0.3),
    "gru": lambda: Whole(nn.GRU, bidirectional=True),
    "cell": lambda: Steps(nn.LSTMCell(4, 4)),
    "custom": lambda: Steps(Elman()),
    "loop": Scan,
}


def build(layer, size):
    return nn.Sequential(*(layer() for _ in range(size.modules)), nn.Dropout(0.1), nn.Linear(4, 4))


def data(size):
    return torch.randn(size.length, size.batch, 4)


def train(model, size, step=None, every=1):
    """`step(x)` does the forward and backward pass, and may return something to compare."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    for number in range(size.steps):
        x = data(size)
        seen.append(model(x).square().mean().backward() if step is None else step(x))
        if number % every == every - 1:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return seen, model.state_dict()


def for_each_layer(function):
    for name, layer in LAYERS.items():
        PATTERNS[f"{function.__name__}-{name}"] = functools.partial(
            lambda layer, size: function(build(layer, size), size), layer
        )


@for_each_layer
def accumulation(model, size):
    return train(model, size, every=2)


@for_each_layer
def checkpoints(model, size):
    def step(x):
        checkpoint(model, x, use_reentrant=False).sum().backward()
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
        return x.grad

    return train(model, size, step)


@for_each_layer
def selective_checkpoint(model, size):
    def policy(context, operation, *args, **kwargs):
        is_kept = operation in (torch.ops.aten.tanh.default, torch.ops.aten.sum.default)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    options = {"use_reentrant": False, "context_fn": contexts}
    return train(model, size, lambda x: checkpoint(model, x, **options).sum().backward())


@for_each_layer
def two_losses_and_evaluation(model, size):
    def step(x):
        output = model(x)
        output[0].sum().backward(retain_graph=True)
        output[-1].sum().backward()
        with torch.inference_mode():
            return model(x), model(x * torch.nan).isnan().sum()

    return train(model, size, step)


@for_each_layer
def gradient_penalty(model, size):
    def step(x):
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        grad.square().sum().backward()

    return train(model, size, step)


@for_each_layer
def loss_scale(model, size):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05), torch.amp.GradScaler("cpu")
    for _ in range(size.steps):
        scaler.scale(model(data(size)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict(), scaler.get_scale()


@for_each_layer
def flop_count(model, size):
    def step(x):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    return train(model, size._replace(steps=2), step)


@for_each_layer
def batched_gradients(model, size):
    def step(x):
        model.eval()(x).sum().backward()
        options = {"vectorize": True, "create_graph": True}
        return torch.autograd.functional.jacobian(lambda x: model(x)[-1, 0], x, **options)

    return train(model, size._replace(steps=2), step)


@for_each_layer
def wrong_input(model, size):
    def step(x):
        model(x).sum().backward()
        try:
            model(x[..., :3])
        except RuntimeError as error:
            return str(error)

    return train(model, size, step)


@for_each_layer
def nan_batch_is_skipped(model, size):
    def step(x):
        x[1, 0, 0] = torch.nan if random.random() < 0.4 else 0
        if (loss := model(x).sum()).isfinite():
            loss.backward()

    return train(model, size, step)


@pattern
def packed(size):
    model = nn.LSTM(4, 4, 2)

    def step(x):
        lengths = np.random.randint(1, len(x) + 1, size.batch).tolist()
        output, _ = model(pack_padded_sequence(x, lengths, enforce_sorted=False))
        pad_packed_sequence(output)[0].sum().backward()

    return train(model, size, step)


@pattern
def state_carried_between_windows(size):
    model, state = nn.GRU(4, 4), [None]

    def step(x):
        output, h = model(x, state[0])
        output.mul_(2).sum().backward()
        state[0] = h.detach()

    return train(model, size, step)


@pattern
def copies_and_a_thread(size):
    model = build(LAYERS["custom"], size)
    result = train(model, size)
    twin = copy.deepcopy(model)
    thread = threading.Thread(target=train, args=(twin, size))
    thread.start()
    thread.join()
    return result, twin.state_dict()


@pattern
def reads_its_own_code(size):
    class Decorated(Elman):
        @torch.enable_grad()
        def forward(self, x, /, h=None, *rest, gain: float = 2.0, **options):
            """Its docstring."""
            return super().forward(x, h, gain=gain)

    class Generator(nn.Module):
        def forward(self, x):
            yield x

    def facts(function):
        code = function.__code__
        return [
            (code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_posonlyargcount),
            (code.co_name, code.co_filename, code.co_firstlineno, function.__qualname__),
            (function.__defaults__, function.__kwdefaults__, function.__doc__, function.__module__),
            (str(inspect.signature(function)), str(inspect.getfullargspec(function))),
            (inspect.getsource(function), inspect.isgeneratorfunction(function)),
            (inspect.isfunction(function), inspect.ismethod(function), sorted(vars(function))),
        ]

    model = Steps(Decorated())
    model.others = nn.ModuleList([Generator(), nn.Linear(1, 1), nn.LSTM(1, 1)])
    trained = train(model, size)
    try:
        model.cell(1, 2, 3, x=4, h=5)
    except TypeError as error:
        message = str(error)
    functions = [each.forward for module in model.modules() for each in (module, type(module))]
    return trained, message, [facts(function) for function in functions]


@pattern
def export_and_make_fx(size):
    model, x = Elman(), torch.ones(2, 4)

    def gradient(x):
        return torch.autograd.grad(model(x, model(x, model(x))).sum(), x)[0]

    trained = train(steps := Steps(model), size)
    graphs = [make_fx(gradient)(x.clone().requires_grad_()).code]
    if size == SIZES["usual"]:  # it takes seconds
        graphs += [torch.export.export(model, (x,), strict=True).graph_module.code]
    return trained, graphs, steps.state_dict()


@pattern
def recursion_near_the_limit(size):
    class Tree(Elman):
        def forward(self, x, depth):
            return x if depth == 0 else super().forward(x, self(x, depth - 1))

    model, limit = Tree(), sys.getrecursionlimit()
    depth = (limit - len(inspect.stack())) // 4 - 10
    trained = train(model, size._replace(steps=2), lambda x: model(x[0], depth).sum().backward())
    with torch.no_grad():
        output = model(torch.ones(4), depth)
    try:
        model(torch.ones(4), -1)
    except RecursionError:
        return trained, output, sys.getrecursionlimit() - limit


@pattern
def deleted_tensor(size):
    class Trainer:
        def fit(self):
            model, large = build(LAYERS["lstm"], size), torch.zeros(1000)
            alive = weakref.ref(large)
            model(data(size)).sum().backward()
            del large
            model(data(size)).sum().backward()
            return alive() is None

    gc.disable()
    try:
        return Trainer().fit()
    finally:
        gc.enable()


def digest(value):
    if isinstance(value, torch.Tensor):
        return hashlib.sha1(value.detach().contiguous().numpy().tobytes()).hexdigest()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return hashlib.sha1(repr([digest(item) for item in items]).encode()).hexdigest()
    return repr(value)


def outcome(function, size):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    try:
        result = digest(function(size))
    except Exception as error:
        result = f"raised {type(error).__name__}: {str(error)[:200]}"
    return [result, digest([torch.get_rng_state(), random.random(), np.random.rand()])]


if __name__ == "__main__":
    importlib.import_module("torch._dynamo")  # as the first optimizer would
    gc.freeze()  # each new model is looked for on the heap
    outcomes, larger = {}, itertools.cycle(["long and wide", "deep"])
    for name, function in PATTERNS.items():
        # There is an odd number of layers, so each pattern and each layer gets both larger sizes.
        for label in ("usual", next(larger)) if name.endswith(tuple(LAYERS)) else SIZES:
            outcomes[f"{name}-{label}"] = outcome(function, SIZES[label])
    print(json.dumps(outcomes))
