"""What a job that runs for days needs of the hooks: control, incidents, and restarts."""

import copy
import json
import threading
import time

import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.client.rig import accounts, events
from tests.store.test_snapshot import command


def train_step(model, optimizer, bad=False, skips=False):
    x = torch.randn(4, 2, 3)
    x[2, 1, 0] = torch.nan if bad else 0
    optimizer.zero_grad()
    loss = model(x)[0].square().mean()
    if not (bad and skips == "backward"):
        loss.backward()
    if not (bad and skips):
        optimizer.step()


def test_control_changes_steps_signals_and_tensors_from_the_step_that_it_prints(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("sidecar.server.control._CONTROL_LEAD", 1.0)
    model, steps, firsts = nn.LSTM(3, 4), 0, []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, out=tmp_path):
        for options in (["--every", "3", "--signals", "h,gate.f", "--tensors"], ["--pause"]):
            asking = threading.Thread(target=command, args=["control", tmp_path, *options])
            asking.start()
            while asking.is_alive():
                train_step(model, optimizer)
                steps += 1
                asking.join(0.05)
            firsts.append(events(tmp_path, "settings_changed")[-1]["step"])
            while steps < firsts[-1] + 10:
                train_step(model, optimizer)
                steps += 1
                asking.join(0.05)
    first, last = firsts
    expected = [step for step in range(last) if step % (10 if step < first else 3) == 0]
    run = open_run(tmp_path)
    assert accounts(tmp_path) == (expected, {}) and len(run.metrics()) == steps
    for step, rows in run.stats().groupby("step"):
        assert set(rows.signal) == ({"h", "gate.f"} if step >= first else {"h", "c"})
    assert run.tensor("model.l0", "gate.f", step=expected[-1]).shape == (4, 2, 4)
    assert run.manifest["settings"]["max_size"] == 10**10


@pytest.mark.parametrize("skips", ["update", "backward"])
@pytest.mark.parametrize("steps_after", [0, 5])
def test_the_nan_that_reaches_the_weights_is_stored_after_any_number_of_skipped_ones(
    tmp_path, skips, steps_after
):
    model = nn.GRU(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, out=tmp_path, every=1000, health=False):
        for batch in range(61):
            train_step(model, optimizer, bad=batch % 2 or batch == 60, skips=batch < 60 and skips)
        for _ in range(steps_after):
            train_step(model, optimizer)
    run, fatal = open_run(tmp_path), 60 if skips == "update" else 30
    last = run.incidents().iloc[-1]
    assert (last.step, last.captured) == (fatal, "full") and len(run.incidents()) <= 11
    assert accounts(tmp_path)[0][-1] == fatal and run.stats(steps=fatal).nonfinite.any()
    assert (
        events(tmp_path, "incidents_omitted")[-1]["count"] + len(run.incidents())
        == 31 + steps_after
    )


@pytest.mark.parametrize(
    ("kind", "start_step", "update"),
    [("Adam", 0, 7), ("Adam", 14, 7), ("SGD", 7, 7), ("SGD", 0, 0)],
)
def test_updates_go_on_from_a_checkpoint(tmp_path, kind, start_step, update):
    before, model = nn.GRU(3, 4), nn.GRU(3, 4)
    saved, optimizer = (
        getattr(torch.optim, kind)(each.parameters(), 0.01) for each in (before, model)
    )
    for _ in range(7):
        train_step(before, saved)
    optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    train_step(before, saved)  # another model's optimizer, which is ahead
    with watch(model, out=tmp_path, every=1, start_step=start_step, health=False):
        for _ in range(3):
            train_step(model, optimizer)
    for table in (open_run(tmp_path).steps(), open_run(tmp_path).metrics()):
        assert list(table["update"]) == [update, update + 1, update + 2]
        assert list(table.step) == [start_step, start_step + 1, start_step + 2]


def test_trace_next_names_the_operation_from_the_step_that_it_prints(tmp_path, monkeypatch):
    monkeypatch.setattr("sidecar.server.control._CONTROL_LEAD", 1.0)
    model, step, first = nn.GRU(3, 4), 0, None
    asking = threading.Thread(target=command, args=["control", tmp_path, "--trace-next", "2"])
    with watch(model, out=tmp_path, health=False):
        asking.start()
        while first is None or step < first + 3:
            output = model(torch.randn(4, 2, 3))[0]
            is_bad = first is not None and step >= first
            torch.sqrt(output.abs().sum() * (-1 if is_bad else 1)).backward()
            model.zero_grad()
            step += 1
            time.sleep(0.05)
            if first is None and not asking.is_alive():
                first = events(tmp_path, "settings_changed")[0]["step"]
    details = [json.loads(each) for each in open_run(tmp_path).incidents().detail]
    assert [each.get("operation", {}).get("name") for each in details] == ["sqrt", "sqrt", None]
