"""A loop is a site like any other, under `sidecar run` and `watch`."""

import runpy
import sys

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, watch
from sidecar.readers import open_run
from tests.hooks.loop_models import RECURRENT, B, D, H, T, build
from tests.hooks.processes import SCRIPTS, launched

SCRIPT, SITE = SCRIPTS / "loops.py", "rnn.loop0"
_tracer = sys.gettrace  # tracing pauses for a function that names it


def unwatched(folder, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["loops.py", str(folder / "plain"), *words])
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return torch.load(folder / "plain")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    launched(folder / "run", "--tensors --signals state,reach", SCRIPT, folder / "ours")
    plain = unwatched(folder)
    torch.testing.assert_close(torch.load(folder / "ours"), plain, rtol=0, atol=0, equal_nan=True)
    return open_run(folder / "run"), plain["gradients"]


@pytest.mark.parametrize("step", [0, 10, 20])
def test_the_tables_hold_the_true_gradients(recorded, step):
    run, gradients = recorded
    expected = gradients[step].numpy()
    assert run.tensor(SITE, "state.h", step=step) == pytest.approx(expected, abs=1e-12)
    assert run.tensor(SITE, "reach.state.h", step=step) == pytest.approx(expected[::-1], abs=1e-12)
    norms = run.aggregate(SITE, "state.h", steps=step).sort_values("t").l2
    assert list(norms) == pytest.approx(gradients[step].norm(dim=(1, 2)).tolist())


def test_the_verdict_goes_to_the_loop_and_an_incident_has_its_boundary(recorded, tmp_path):
    run, gradients = recorded
    diagnosis, norms = run.diagnose(), gradients[20].norm(dim=(1, 2))
    sites = {site.site: site for site in diagnosis.sites}
    assert sites["rnn.u"].verdict == "unknown"
    assert sites[SITE].decay == pytest.approx(float(norms[0] / norms[-1]) ** (1 / 29), abs=2e-3)
    assert "reach" in set(run.health(site=SITE).measure)
    first = diagnosis.first_nonfinite
    assert (first.step, first.sample, first.t, first.source) == (17, 2, 11, "input")
    assert SITE in run.report(tmp_path / "report.html").read_text()


def test_a_clamp_on_the_command_line_equals_hooks_in_the_loop(tmp_path):
    launched(tmp_path / "run", "--clamp rnn:state.h=0.5", SCRIPT, tmp_path / "ours")
    weights = torch.load(tmp_path / "ours")["weights"]
    torch.testing.assert_close(weights, unwatched(tmp_path, "0.5")["weights"], rtol=0, atol=1e-12)
    assert not torch.equal(weights["rnn.u.weight"], unwatched(tmp_path)["weights"]["rnn.u.weight"])


class Late(nn.Module):
    """Its loop begins to run when `is_recurrent` is set."""

    is_recurrent = False

    def __init__(self):
        super().__init__()
        self.rnn, self.decay = nn.GRU(D, H), nn.Parameter(torch.rand(H))

    def forward(self, x):
        outputs = self.rnn(x)[0]
        trace = outputs[0]
        if self.is_recurrent:
            for output in outputs:
                trace = torch.tanh(self.decay * trace + output)
        return trace


def test_a_loop_that_begins_later_is_found_and_none_is_looked_for_until_then(tmp_path):
    model, traced = Late(), []
    model.rnn.register_forward_hook(lambda *_: traced.append(is_tracing()))
    with watch(model, out=tmp_path / "run"):
        for step in range(71):
            model.is_recurrent = step >= 45
            model(torch.randn(T, B, D)).sum().backward()
    assert traced[0] and not any(traced[21:45])
    rows = open_run(tmp_path / "run").stats("model.loop0")
    assert {60, 70} <= set(rows.step) <= {50, 60, 70} and set(rows.signal) == {"state.trace"}


def is_tracing():
    if hasattr(sys, "monitoring"):
        return "grad-sidecar" in map(sys.monitoring.get_tool, range(6))
    return _tracer() is not None


def test_loops_can_be_turned_off():
    model, step = build(RECURRENT["Elman"])
    model.register_forward_hook(lambda *_: pytest.fail("traced") if is_tracing() else None)
    with capture(model, loops=False) as grads:
        step()
    assert not grads.keys()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_loop_around_a_cell_adds_nothing(kind):
    model, state = nn.ModuleDict({"cell": kind(D, H)}), None
    with capture(model) as grads:
        for row in torch.randn(T, B, D):
            state = model.cell(row, state)
        state[0].sum().backward()
    assert {site for site, _ in grads.keys()} == {"cell"}  # noqa: SIM118


BARE = """
import torch
torch.manual_seed(0)
W, U = (torch.randn(4, 4).requires_grad_() for _ in range(2))
for step in range(14):
    x, h, W.grad, U.grad = torch.randn(9, 2, 4), torch.zeros(2, 4), None, None
    x[3, 1, 0] = torch.nan if step == 13 else 0
    for row in x:
        h = torch.tanh(row @ W + h @ U)
    h.sum().backward()
    print(torch.cat([W.grad, U.grad]).norm().item())
"""


def test_a_script_with_no_module_has_metrics_and_no_guess_at_the_cause_of_a_nan(tmp_path):
    (tmp_path / "bare.py").write_text(BARE)
    norms = launched(tmp_path / "run", "", tmp_path / "bare.py", fresh=True).stdout.split()
    run = open_run(tmp_path / "run")
    assert list(run.metrics().grad_norm) == pytest.approx(list(map(float, norms)), nan_ok=True)
    assert set(run.stats("model.loop0", "state.h").step) == {0, 10}
    first, finding = run.diagnose().first_nonfinite, run.diagnose().findings[0]
    assert (first.step, first.source, first.t) == (13, None, None) and "--every 1" in finding.text
