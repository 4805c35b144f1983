"""What cannot be recorded is said, and costs no memory."""

import pytest
import torch

from sidecar.hooks import capture, clamp, steer
from sidecar.readers import open_run
from tests.hooks.models import Tagger
from tests.hooks.processes import python

TOO_LARGE = """
import resource, sys, torch
from torch import nn
from sidecar.hooks import watch
from tests.hooks.models import Elman

def step(model, x):
    if isinstance(model, nn.LSTM):
        return model(x)[0].sum().backward()
    h = x.new_zeros(1, 768)
    for row in x:
        h = model(row, h)
    h.sum().backward()

models, x = (nn.LSTM(384, 384), Elman(384, 768)), torch.randn(400, 1, 384)
for model in models:
    step(model, x)
    handle = watch(model, out=sys.argv[1], signals="all", tensors=True, every=1, health=False)
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20),) * 2)
for model in models * 2:
    step(model, x)
"""


def test_a_record_that_would_be_too_large_is_refused_before_it_is_built(tmp_path):
    """Each model's step would take well over 1 GiB, and the process may grow by 400 MiB."""
    said = python("-c", TOO_LARGE, tmp_path).stderr
    assert said.count("Most of it is `params`: leave that out of signals=") == 2
    assert open_run(tmp_path).steps().reason.tolist() == ["too_large"] * 4


WIDE_CELL = """
import resource, sys, torch
from sidecar.hooks import watch
from tests.hooks.models import Elman

model, x, peaks = Elman(384, 768), torch.randn(200, 1, 384), []
for is_watched in (False, True):
    if is_watched:
        watch(model, out=sys.argv[1], signals=["params", "reach"])
    h = x.new_zeros(1, 768)
    for row in x:
        h = model(row, h)
    h.sum().backward()
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
print(peaks[1] - peaks[0])
"""


def test_no_gradient_of_a_weight_is_held_for_each_timestep(tmp_path):
    """That would take 675 MiB, for each of `reach`, `params` and the health check."""
    assert int(python("-c", WIDE_CELL, tmp_path).stdout) < 350
    assert {"reach.output", "param.inner.weight"} < set(open_run(tmp_path).stats().signal)


def penalized_step(model):
    """The score is linear in the last state, so the penalty's gradient reaches no output."""
    x = torch.randn(5, 3, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x)[-1].sum(), x, create_graph=True)
    (model(torch.randn(5, 3, 2)).mean() + slope.square().sum()).backward()


@pytest.mark.parametrize("kind", ["gru", "cell", "custom"])
def test_a_penalty_is_named_whatever_the_loss_looks_like(kind):
    model = Tagger(kind)
    model.rnn = torch.nn.GRU(2, 4) if kind == "gru" else model.rnn
    model.start = (lambda x: (x.new_zeros(1, 3, 4),)) if kind == "gru" else model.start
    with capture(model, signals="params"), pytest.warns(match="second-order gradients"):
        penalized_step(model)
    if kind != "custom":
        with steer(model, clamp("rnn", "h", 1e-9)), pytest.warns(match="cannot act on the second"):
            penalized_step(model)
