"""On an untested torch that has changed, recording stands down and steering raises."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.hooks._base import private, self_test, versions
from tests.hooks.processes import launched

CHANGES = {
    "numbering of autograd's nodes": (private, "next_node_id", lambda: 0),
    "entry to autograd's engine": (private, "ENGINE", (torch.autograd, "grad_mode")),
    "kernels of nn.LSTM": (nn.GRU, "forward", lambda self, x: x),
    "kernels of the cells": (nn.LSTMCell, "forward", lambda self, x: x),
    "versions, views and hooks": (private, "version", lambda tensor: tensor._gone),
    "parameters and children": (private, "children", lambda module: {}),
    "guards against autograd": (private, "untracked", torch.enable_grad),
    "frames of checkpoints": (private, "checkpoint_frame", lambda: (None, False)),
}


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    self_test.first_failure.cache_clear()
    yield
    self_test.first_failure.cache_clear()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch.device("meta")])
def test_this_torch_passes_and_nothing_is_changed(untested, mode):
    before = torch.get_rng_state(), dict(vars(private.KERNELS)), getattr(*private.ENGINE)
    with mode() if callable(mode) else mode:
        assert self_test.first_failure() is None
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (vars(private.KERNELS), getattr(*private.ENGINE)) == before[1:]


@pytest.mark.parametrize("subject", CHANGES)
def test_each_change_is_found(untested, monkeypatch, subject):
    monkeypatch.setattr(*CHANGES[subject])
    assert subject in self_test.first_failure()


def test_watch_stands_down_and_the_others_raise(untested, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(private, "next_node_id", lambda: 0)
    rnn = nn.LSTM(2, 3)
    with watch(rnn, out=tmp_path / "run"):
        rnn(torch.ones(4, 1, 2))[0].sum().backward()
    (line,) = capsys.readouterr().err.splitlines()
    assert "torch 2.99.0 is not supported" in line and line.endswith("goes on, unrecorded")
    assert rnn.weight_hh_l0.grad.any() and not (tmp_path / "run").exists()
    for refused in (lambda: steer(rnn, clamp("model", "c", 1)), lambda: capture(rnn)):
        with pytest.raises(RuntimeError, match="Upgrade grad-sidecar, or use torch 2"):
            refused()


@pytest.mark.parametrize(("suffix", "tested"), [("", True), ("+cu130", True), (".dev1", False)])
def test_a_build_is_its_release_but_a_nightly_is_not(monkeypatch, suffix, tested):
    monkeypatch.setattr(torch, "__version__", versions.TESTED[-1] + suffix)
    assert versions.is_tested() == tested


# The launcher attaches as soon as torch has loaded, so the change is made by a module within it.
FUTURE_TORCH = """
import sys

class Change:
    def find_spec(self, name, path=None, target=None):
        if name == "sidecar.hooks._base.versions":
            sys.modules["torch"].__version__ = "2.99.0"
            del sys.modules["torch"]._C._current_graph_task_id

sys.meta_path.insert(0, Change())
import torch
from sidecar.hooks import clamp, steer, tap, watch

rnn = torch.nn.LSTM(2, 3)
with watch(rnn, out="unused"):
    tap(rnn(torch.ones(4, 1, 2))[0], "h").sum().backward()
try:
    steer(rnn, clamp("model", "c", 1))
except RuntimeError as error:
    print(error)
"""


def test_a_private_name_that_is_gone_does_not_stop_the_import(tmp_path):
    done = launched(tmp_path, "", "-c", FUTURE_TORCH, fresh=True)
    assert "torch 2.99.0 is not supported" in done.stdout and "Traceback" not in done.stderr
    assert "not recorded: torch 2.99.0" in done.stderr and "_current_graph_task_id" in done.stderr
