"""`Run.summary` and `Run.report`. Their contents are tested through the commands, in tests/cli."""

import pytest

from sidecar.readers import open_run
from sidecar.terms.errors import UsageError
from tests.readers.commands import HOSTILE, eventful_run, sidecar


def test_a_printed_summary_is_the_output_of_inspect(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    eventful_run(tmp_path, HOSTILE)
    expected = sidecar("inspect", tmp_path).stdout.rstrip()
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert str(open_run(tmp_path).summary()) == expected


def test_a_report_goes_into_the_run_or_where_it_is_told(tmp_path):
    run = open_run(eventful_run(tmp_path / "run"))
    inside, outside = run.report(), run.report(str(tmp_path / "other.html"))
    assert (inside, outside) == (run.path / "report.html", tmp_path / "other.html")
    assert b"forward state at step 5" in inside.read_bytes()
    assert inside.read_bytes() == outside.read_bytes()
    with pytest.raises(UsageError, match="is not a report"):
        run.report(run.path / "run.json")


def test_progress_is_reported_and_the_views_share_one_reading(tmp_path):
    calls = []
    run = open_run(eventful_run(tmp_path), progress=lambda *call: calls.append(call))
    run.diagnose()
    assert calls[-1][1] == 1 and all(0 < done <= 1 for _, done in calls)
    calls.clear()
    run.summary()
    run.report()
    assert calls == [("Drawing", 1)]
