"""A quick subset of `scripts/check-findings`: real trainings, their findings, and the fixes."""

import importlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from sidecar.hooks import watch
from sidecar.readers import open_run

# With the steps that each needs. The guides train `vanishing` and `truncated` under the command.
STEPS = {
    "sine": 100,
    "text_stream": 60,
    "level_slow": 60,
    "one_batch": 100,
    "first_word_packed": 30,
    "copy_cut": 200,
    "gain_stack": 30,
    "raw_sine": 30,
    "fast_demand": 100,
}
FIXED = {"gain_stack": 80, "raw_sine": 150, "fast_demand": 80}


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "scripts/findings")
        yield importlib.import_module("train"), importlib.import_module("prove")


@pytest.fixture(scope="module")
def alarms(scripts, tmp_path_factory):
    """By task. All are watched at the defaults, and one sidecar serves them."""
    train, out = scripts[0], tmp_path_factory.mktemp("findings")
    make = train.Net
    with pytest.MonkeyPatch.context() as patch, ExitStack() as handles:

        def watched(*arguments):
            model = make(*arguments)
            handles.enter_context(watch(model, out=out, name=name))
            return model

        patch.setattr(train, "Net", watched)
        for name, steps in STEPS.items():
            train.train(replace(train.TASKS[name], steps=steps), seed=0)
    findings = [each for each in open_run(out).diagnose().findings if each.level != "note"]
    assert {finding.model for finding in findings} <= set(STEPS)
    return {name: [each for each in findings if each.model == name] for name in STEPS}


@pytest.mark.parametrize("name", STEPS)
def test_a_run_gets_its_cause_and_no_other(name, scripts, alarms):
    train = scripts[0]
    task, codes = train.TASKS[name], {alarm.code for alarm in alarms[name]}
    if task.truth == "healthy":
        assert not codes
    else:
        assert codes - {"spike"} == {task.truth}
    if name in FIXED:
        (fix,) = [alarm.fix for alarm in alarms[name] if alarm.code == task.truth]
        task = replace(task, steps=FIXED[name])
        assert train.train(task, 0, fix) < task.goal < train.train(task, 0)


def test_the_script_prints_truth_against_finding(scripts, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["prove.py", "low_bias", "--seeds", "0"])
    assert scripts[1].main() == 0
    printed = capsys.readouterr().out
    assert "| low_bias | dead | dead (1) |" in printed and "rescued the run: 1 of 1" in printed
