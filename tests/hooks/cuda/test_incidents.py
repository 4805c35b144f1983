"""Incidents on a device, whose numbers arrive late and are never waited for."""

import copy

import pandas as pd
import pytest
import torch

from sidecar.hooks import reproduce, watch
from sidecar.readers import open_run
from tests.hooks.incidents.runs import BAD, SAMPLE, T, batch, loss_of, place
from tests.hooks.models import Tagger
from tests.hooks.oracle import close, no_waiting
from tests.mock_cuda import controls

pytestmark = [pytest.mark.cuda, pytest.mark.mock_cuda]


def train(model, device, fault, lag=1, steps=BAD + 8):
    """The device catches up with the host every `lag` steps, after the optimizer has run."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 if fault != "input" else 0.0)
    with torch.no_grad():  # cuDNN itself waits once, to seed its dropout
        model(batch(0, None, device)[0])
    with controls.lagging(), no_waiting(device):
        for step in range(steps):
            optimizer.zero_grad()
            loss = loss_of(model, *batch(step, fault if step == BAD else None, device))
            if not (fault == "skip" and step == BAD):
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            if step % lag == lag - 1:
                controls.catch_up()


@pytest.mark.parametrize("kind", ["gru", "cell", "custom"])
def test_a_spike_is_stored_in_full_a_step_late(tmp_path, device, kind):
    first = Tagger(kind)
    model, twin, chosen = (copy.deepcopy(first).to(device) for _ in range(3))
    train(twin, device, "spike")
    with watch(model, out=tmp_path / "a", incidents="save"):
        train(model, device, "spike")
    with watch(chosen, out=tmp_path / "b", every=BAD):
        train(chosen, device, "spike")
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        close(ours, theirs, 1e-6)
    run = open_run(tmp_path / "a")
    assert run.steps().step.tolist() == [0, 10, BAD, 20] and len(run.metrics()) == BAD + 8
    assert [place(each) for each in run.diagnose().spikes] == [(BAD, 0, SAMPLE, T, "loss")]
    ours, theirs = (each.stats(steps=BAD).l2 for each in (run, open_run(tmp_path / "b")))
    pd.testing.assert_series_equal(ours, theirs, rtol=1e-4)
    grads = reproduce(run.path / run.incidents().file[0], twin)
    stored = run.stats(steps=BAD, site=model.site, signal=model.signal).l2.tolist()
    close(grads[model.site, model.signal].norm(dim=(1, 2)), torch.tensor(stored), 1e-4)


@pytest.mark.parametrize(
    ("kind", "fault", "lag", "reason"),
    [
        ("gru", "input", 6, "more than 2 steps behind"),
        ("gru", "skip", 1, "had been let go"),
    ],
)
def test_where_only_the_boundary_is_kept_the_row_says_why(
    tmp_path, device, kind, fault, lag, reason
):
    model = Tagger(kind).to(device)
    with watch(model, out=tmp_path):
        train(model, device, fault, lag, steps=BAD + 5)
    run = open_run(tmp_path)
    incident = next(run.incidents().itertuples())
    assert (incident.step, incident.captured) == (BAD, "boundary") and reason in incident.reason
    assert place(run.diagnose().first_nonfinite) == (BAD, 0, SAMPLE, T, "input")


def test_an_incident_in_a_stack_with_dropout_is_stored_in_full(tmp_path, device):
    model = Tagger("lstm").to(device)
    with watch(model, out=tmp_path):
        train(model, device, "input", steps=BAD + 3)
    run = open_run(tmp_path)
    assert run.incidents().captured[0] == "full" and not run.steps().approximate.any()
    assert place(run.diagnose().first_nonfinite) == (BAD, 0, SAMPLE, T, "input")
