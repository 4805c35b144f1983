"""Trainings that test recording's limits. Usage: limits.py long|memory|signals. It prints JSON."""

import ctypes
import json
import random
import re
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.hooks.patterns import Elman, Scan, Steps, Whole


def long(length=1500):
    """On a stack of 512 kB, which stands for 16 times the length on an ordinary one."""
    models = [Whole(nn.GRU), Steps(nn.LSTMCell(4, 4)), Steps(Elman()), Scan()]
    narrow = Whole(nn.RNN)

    def train():
        for model in models:
            for _ in range(2):
                model(torch.randn(length, 2, 4)).sum().backward()
            model(torch.randn(length, 2, 4))  # a graph that backward never frees
        # Only the node that stacks its timesteps leads to them, so it takes more to overflow.
        narrow(torch.randn(4 * length, 2, 4)).sum().backward()

    models[0](torch.randn(3, 2, 4)).sum().backward()  # imports need a larger stack
    threading.stack_size(512 << 10)
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    return [all(each.grad.isfinite().all() for each in model.parameters()) for model in models]


class Segments(nn.Module):
    def __init__(self, cell, is_reentrant):
        super().__init__()
        self.cell, self.is_reentrant = cell, is_reentrant

    def segment(self, h, xs):
        for x in xs:
            h = self.cell(x, h)
        return h

    def forward(self, xs):
        h = torch.zeros(xs.shape[1], 128, requires_grad=True)
        for part in xs.split(10):
            h = checkpoint(self.segment, h, part, use_reentrant=self.is_reentrant)
        return h


class WideCell(nn.Linear):
    def forward(self, x, h):
        return torch.tanh(super().forward(x) + h)


class WideScan(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay, self.readout = nn.Parameter(torch.rand(4, 32)), nn.Parameter(torch.randn(32))

    def forward(self, xs):
        h, outputs = torch.zeros(xs.shape[1], 4, 32), []
        for x in xs:
            h = self.decay * h + x[..., None]
            outputs.append(h @ self.readout)
        return torch.stack(outputs)


def megabytes(key):
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def memory():
    """Each model's peak in its first two steps. All its states together take 100 MB."""
    torch.set_flush_denormal(True)  # the gradients fade, and subnormal numbers are slow
    models = {
        "checkpointed cell": Segments(nn.RNNCell(4, 128), False),
        "reentrant custom cell": Segments(WideCell(4, 128), True),
        "scan": WideScan(),
    }
    checkpoint(nn.RNNCell(1, 1), torch.ones(1), use_reentrant=False).sum().backward()  # imports
    peaks = {}
    for name, model in models.items():
        for _ in range(2):
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = megabytes("VmRSS")
            model(torch.randn(200, 1024, 4)).square().mean().backward()
            peaks.setdefault(name, []).append(megabytes("VmHWM") - before)
    return peaks


class Preempted(Exception):
    pass


def signals():
    """How many of a handler's exceptions did not reach the script."""
    fired, lost = [], 0

    def handler(number, frame):
        del number, frame
        fired.append(True)
        raise random.choice((Preempted, TimeoutError, RuntimeError))("from the handler")

    signal.signal(signal.SIGALRM, handler)
    # Python itself discards an exception that interrupts a finalizer. That one is sent again.
    sys.unraisablehook = lambda _: (fired.clear(), signal.setitimer(signal.ITIMER_REAL, 0.001))
    model = nn.Sequential(Whole(nn.LSTM), Steps(nn.GRUCell(4, 4)), Steps(Elman()), Scan())
    model(torch.randn(5, 2, 4)).sum().backward()
    for _ in range(int(sys.argv[2])):
        fired.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.03))
            while not fired:
                model(torch.randn(5, 2, 4)).sum().backward()
            lost += 1
        except (Preempted, TimeoutError, RuntimeError) as error:
            if error.args != ("from the handler",):
                raise
    for _ in range(20):  # recording must have recovered
        model(torch.randn(5, 2, 4)).sum().backward()
    return [lost, torch.is_grad_enabled()]


print(json.dumps(globals()[sys.argv[1]]()))
