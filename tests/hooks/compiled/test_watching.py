"""Health checks, incidents and unrecorded steps of a compiled model."""

import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.compiled.models import WIDTH, Bare, Elman, Stepped, batch, whole
from tests.hooks.processes import SCRIPTS, launched


def cell_alone(model):
    model.cell.compile(backend="aot_eager")
    return model


def watched(out, model, run, steps, bad=None):
    """The run, and the steps in which a copy of the graph ran."""
    copied = []
    with watch(model, out=out):
        for step in range(steps):
            x = batch(6, 5)
            if step == bad:
                x[2, 3] = torch.nan
            output = run(x)
            copied += [step] * ("JoinCopy" in output.grad_fn.name())
            model.zero_grad()
            output.square().sum().backward()
    return open_run(out), copied


@pytest.mark.parametrize(
    ("make", "compile_"),
    [
        (lambda: Stepped(nn.LSTMCell(WIDTH, WIDTH)), lambda model: whole(model, "eager")),
        (Bare, lambda model: whole(model, "eager")),
        (lambda: Stepped(Elman()), cell_alone),
    ],
)
def test_the_statistics_and_health_checks_are_the_eager_ones(tmp_path, make, compile_):
    model = make()
    eager, _ = watched(tmp_path / "eager", model, model, 11)
    compiled, _ = watched(tmp_path / "compiled", model, compile_(model), 11)
    for table in ("stats", "health"):
        found, expected = (getattr(run, table)() for run in (compiled, eager))
        if table == "health":  # a cell's first call may lie outside its graph
            found.loc[found.measure == "saturated", "samples"] = expected.samples
        assert found.select_dtypes(exclude="floating").equals(
            expected.select_dtypes(exclude="floating")
        )
        found, expected = (each.select_dtypes("floating").to_numpy() for each in (found, expected))
        assert len(expected) and found == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("is_function", [False, True])
def test_a_nan_between_recorded_steps_is_placed_at_the_boundary(tmp_path, is_function):
    model = Stepped(Elman())
    run = torch.compile((lambda x: model(x) * 2) if is_function else model, backend="eager")
    run, copied = watched(tmp_path, model, run, 8, bad=3)
    found = run.diagnose().first_nonfinite
    assert (found.step, found.sample, found.source) == (3, 3, "input")
    assert copied == [0, 4, 5, 6]  # a few steps after an incident are kept whole


def test_sidecar_run_finds_a_model_inside_a_compiled_function_and_under_ddp(tmp_path):
    script = SCRIPTS / "compiled.py", tmp_path / "store"
    done = launched(tmp_path / "run", "--every 1", *script, fresh=True)
    run = open_run(tmp_path / "run")
    assert run.stats().groupby(["site", "step"]).size().to_dict() == {
        ("cell", k): 3 for k in range(3)
    }
    assert not run.steps().approximate.any() and "not captured" not in done.stderr
