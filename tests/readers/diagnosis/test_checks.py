"""The list of checks, and what a new check may rely on."""

import importlib
import json
import pkgutil

import numpy as np

from sidecar.readers import open_run
from sidecar.readers._diagnosis import checks
from sidecar.readers._diagnosis.result import Finding
from tests.readers.commands import eventful_run, sidecar
from tests.readers.synthetic import Builder, Signal, decaying


def test_every_check_is_registered():
    names = (f"{checks.__name__}.{each.name}" for each in pkgutil.iter_modules(checks.__path__))
    members = (vars(importlib.import_module(name)).items() for name in names)
    written = {each for found in members for name, each in found if name.startswith("check_")}
    assert set(checks.CHECKS) == written


def test_a_registered_check_is_shown_everywhere_in_order_of_level(tmp_path, monkeypatch):
    def check(analysis):
        rows = analysis.source.read("steps", analysis.where)
        yield Finding("fault", f"There are {len(rows)} rows.")

    monkeypatch.setattr(checks, "CHECKS", (*checks.CHECKS, check))
    run = open_run(eventful_run(tmp_path))
    findings = run.diagnose().findings
    at = findings.index(Finding("fault", "There are 13 rows."))
    assert (findings[at - 1].level, findings[at + 1].level) == ("fault", "warning")
    assert "There are 13 rows." in sidecar("inspect", tmp_path).stdout
    assert b"There are 13 rows." in run.report().read_bytes()


def test_no_message_advises_an_option_that_the_run_was_recorded_with(tmp_path):
    with Builder(tmp_path) as run:
        run.record(9, Signal("rnn", "h", decaying(1.0), enters=None))
        run.record(11, Signal("other", "gate.f", decaying(1.0, scale=np.nan)))
        run.drop(10)
    advice = ["--every 1", "--on-full block", "--signals state,reach", "Add state to"]
    assert all(words in str(open_run(tmp_path).diagnose()) for words in advice)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"] = {"every": 1, "on_full": "block", "signals": ["state", "reach"]}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert not [words for words in advice if words in str(open_run(tmp_path).diagnose())]
