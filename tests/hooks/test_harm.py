"""The first two promises: recording neither changes nor stops training."""

import inspect
import itertools
import json
import math
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import watch
from sidecar.hooks._graph import backward, memory
from sidecar.readers import open_run
from tests.hooks import patterns
from tests.hooks.processes import SCRIPTS, launched, python

LIMITS = SCRIPTS / "limits.py"


def test_ordinary_training_ends_as_it_does_without_recording(tmp_path):
    plain = json.loads(python(Path(patterns.__file__), fresh=True).stdout)
    done = launched(tmp_path, "", Path(patterns.__file__), fresh=True)
    assert not [name for name, (result, _) in plain.items() if result.startswith("raised")]
    assert json.loads(done.stdout) == plain
    assert "recording failed" not in done.stderr
    assert len(open_run(tmp_path).steps().query("status == 'stored'")) > len(plain) / 2


def test_long_graphs_are_freed_without_a_stack_overflow(tmp_path):
    assert json.loads(launched(tmp_path, "", LIMITS, "long").stdout) == [True] * 4
    assert open_run(tmp_path).stats().groupby("model").t.max().tolist().count(1499) == 3


def test_a_large_loop_takes_little_more_memory_than_without_recording(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    plain = json.loads(python(LIMITS, "memory", fresh=True).stdout)
    ours = json.loads(launched(tmp_path, "", LIMITS, "memory", fresh=True).stdout)
    for name, peaks in plain.items():
        recorded, *others = (peak - max(peaks) for peak in ours[name])
        assert recorded < 100 and max(others) < 30, (name, peaks, ours[name])
    assert open_run(tmp_path).stats().groupby("model").size().tolist().count(200) == 3


def test_a_signal_handlers_exception_reaches_the_script(tmp_path):
    done = launched(tmp_path, "--every 2", LIMITS, "signals", 80)
    assert json.loads(done.stdout) == [0, True]
    run = open_run(tmp_path)
    last = run.steps().tail(5)
    assert set(last.status) == {"stored"}
    assert run.stats(steps=last.step.tolist()).groupby("step").site.nunique().tolist() == [4] * 5


def interrupted_at(count, step):
    """Runs a step, with Ctrl-C at our function call of this number. False if it had fewer."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        is_ours = frame.f_globals["__name__"].startswith("sidecar.")
        is_plain = not frame.f_code.co_flags & inspect.CO_GENERATOR  # Python may be finalizing it
        if event == "call" and is_ours and is_plain and next(calls) == count:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_training_and_recording_go_on_wherever_ctrl_c_falls(tmp_path, device):
    model, x = nn.LSTM(4, 4).to(device), torch.randn(3, 2, 4, device=device)

    def two_steps():
        for _ in range(2):
            model.zero_grad()
            model(x)[0].sum().backward()

    with watch(model, out=tmp_path, every=2):
        two_steps()
        interrupts = 0
        for count in range(0, 1200, 3 if device == "cpu" else 29):
            interrupts += interrupted_at(count, two_steps)
            assert (2 * model.weight_hh_l0).requires_grad, count
        assert interrupts > 10
        for _ in range(4):
            two_steps()
    run = open_run(tmp_path)
    last = run.steps().tail(3)
    assert set(last.status) == {"stored"} and last.step.max() >= run.metrics().step.max() - 1


class Pieces(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("fault", [None, "input", "gradient"])
@pytest.mark.parametrize(
    ("layer", "wrapper"),
    [
        ("custom", nn.Sequential),
        ("loop", nn.Sequential),
        ("cell", Pieces),
        ("custom", Pieces),
    ],
)
def test_a_large_loop_gives_the_same_rows_as_a_small_one(
    tmp_path, monkeypatch, layer, wrapper, fault
):
    def record(out):
        torch.manual_seed(0)
        model = wrapper(patterns.LAYERS[layer]())
        with watch(model, out=out, every=2, health=False):
            for step in range(4):
                x, weights = torch.randn(30, 3, 4), torch.randn(30, 3, 1).relu()
                if fault == "input" and step > 1:
                    x[25, 1, 2] = math.nan
                if fault == "gradient" and step > 1:
                    weights[24, 2] = math.inf
                model.zero_grad()
                (model(x) * weights).sum().backward()
        run = open_run(out)
        rows = run.stats().sort_values(["step", "signal", "t"], ignore_index=True)
        return rows, run.incidents().captured.tolist()

    expected, incidents = record(tmp_path / "small")
    monkeypatch.setattr(backward, "MOST_KEPT_BYTES", 200)
    monkeypatch.setattr(backward, "CHUNK_BYTES", 200)
    monkeypatch.setattr(memory.StateSummary, "of", spy := Spy(memory.StateSummary.of))
    rows, large_incidents = record(tmp_path / "large")
    assert spy.calls > 20
    assert large_incidents == incidents and len(incidents) == 2 * bool(fault)
    pd.testing.assert_frame_equal(rows, expected)


class Spy:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.function(*args, **kwargs)
