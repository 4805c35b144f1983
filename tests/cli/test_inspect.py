import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from sidecar.readers import open_run
from sidecar.readers._diagnosis import checks
from sidecar.readers._diagnosis.result import Finding
from tests.readers.commands import HOSTILE, eventful_run, sidecar
from tests.readers.synthetic import Builder, Signal, decaying


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return eventful_run(tmp_path_factory.mktemp("run"))


def test_findings_come_first_and_the_gravest_leads(run):
    lines = sidecar("inspect", run).stdout.splitlines()
    assert lines[0] == f"{run}: 1 fault, 3 warnings (finished, 6 steps stored, 1 dropped, 2 ranks)"
    assert "forward state at step 5: rank 1, rnn.l0, sample 1, timestep 17." in lines[2]
    assert any(line.startswith("- rnn.l0 forgets after 44 timesteps") for line in lines)
    row = ["rnn.l0", "fades", "0.900", "44", "60", "2", "1", "4"]
    assert row in [line.split()[:8] for line in lines]


def test_json_is_strict_and_has_the_promised_keys(run):
    found = json.loads(sidecar("inspect", run, "--json").stdout, parse_constant=pytest.fail)
    (site,) = found["sites"]
    assert site["decay"] == pytest.approx(0.9)
    expected = {"model": "Net", "site": "rnn.l0", "horizon": 44, "verdict": "vanishing"}
    assert expected.items() <= site.items()
    origin = {"step": 5, "rank": 1, "site": "rnn.l0", "t": 17, "sample": 1, "phase": "forward"}
    assert origin.items() <= found["first_nonfinite"].items()


def test_names_stay_text(tmp_path):
    eventful_run(tmp_path, HOSTILE)
    output = sidecar("inspect", tmp_path).stdout
    assert "\x1b" not in output
    for name in HOSTILE:
        assert name.replace("\x1b", r"\x1b") + " forgets after" in output
    sites = json.loads(sidecar("inspect", tmp_path, "--json").stdout)["sites"]
    assert [site["site"] for site in sites] == HOSTILE


def test_a_terminal_without_unicode_is_served(tmp_path):
    result = sidecar("inspect", eventful_run(tmp_path, ["réseau.λ"]), charset="ascii")
    assert result.exit_code == 0 and r"r\xe9seau.\u03bb forgets after 44" in result.stdout


def test_an_empty_run_says_what_recording_needs(tmp_path):
    with Builder(tmp_path):
        assert "No step has been recorded yet" in sidecar("inspect", tmp_path).stdout
    assert "--sites" in sidecar("inspect", tmp_path).stdout
    found = json.loads(sidecar("inspect", tmp_path, "--json").stdout)
    assert (found["sites"], found["first_nonfinite"]) == ([], None)


def test_a_run_of_dropped_steps_says_so(tmp_path):
    with Builder(tmp_path) as builder:
        builder.drop(0, count=4)
    output = sidecar("inspect", tmp_path).stdout
    assert "No step was stored: ring_full" in output and "Dropped 4 chosen steps" in output


def test_a_one_step_run_gets_a_verdict_and_a_hint(tmp_path):
    with Builder(tmp_path) as builder:
        builder.record(0, Signal("rnn", "h", decaying(0.9)))
    output = sidecar("inspect", tmp_path).stdout
    assert "forgets after 44" in output and "Only one step" in output and "--every" in output


@pytest.mark.parametrize("command", ["inspect", "report", "export"])
def test_what_is_no_run_is_named_and_left_alone(tmp_path, command):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        result = sidecar(command, path)
        assert result.exit_code == 1 and str(path) in result.stderr
    assert "run.json" in sidecar(command, tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", ["inspect", "report", "export"])
def test_an_unknown_model_or_attempt_lists_those_that_exist(run, command):
    assert "no model 'Gan'. It has Net" in sidecar(command, run, "--model", "Gan").stderr
    assert "no such attempt. It has 0" in sidecar(command, run, "--attempt", 3).stderr


@contextmanager
def following(path):
    command = [sys.executable, "-m", "sidecar", "inspect", path, "--follow", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        # A test runner in the background would pass on its own deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process, map(json.loads, process.stdout)
        finally:
            process.kill()


def test_follow_reports_each_change_and_ends_with_the_run(tmp_path):
    builder = Builder(tmp_path)
    with following(tmp_path) as (process, reports):
        with builder:
            assert next(reports)["steps"] == 0
            builder.record(0, Signal("rnn", "h", decaying(0.9)))
            builder.flush()
            assert next(reports)["sites"][0]["horizon"] == 44
        assert [report["state"] for report in reports] == ["finished"]
        assert process.wait() == 0


def test_follow_outlasts_a_restart_of_the_sidecar(tmp_path):
    builder = Builder(tmp_path)
    with following(tmp_path) as (_, reports):
        assert next(reports)["state"] == "live"
        builder.crash()
        assert next(reports)["state"] == "crashed"
        with Builder(tmp_path):
            assert next(reports)["state"] == "live"


def test_ctrl_c_ends_follow_quietly(tmp_path):
    with Builder(tmp_path), following(tmp_path) as (process, reports):
        assert next(reports)["state"] == "live"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def test_the_table_names_the_attempt_where_there_are_several(tmp_path):
    with Builder(tmp_path) as builder:
        for attempt, step in ((0, 30), (1, 4)):
            builder.record(step, Signal("rnn", "h", decaying(0.9)), attempt=attempt)
    lines = sidecar("inspect", tmp_path).stdout.splitlines()
    row = ["rnn", "fades", "0.900", "44", "60", "2", "1", "1:4"]
    assert row in [line.split()[:8] for line in lines]


def test_code_in_a_fix_is_whole_on_its_own_line_however_narrow_the_terminal(tmp_path, monkeypatch):
    code = "for w in model.rnn.all_weights: nn.init.orthogonal_(w[1], gain=0.9)"
    finding = Finding("warning", "Bad.", "test", f"Call `a()`, and run: `{code}`. Then train.")
    monkeypatch.setattr(checks, "CHECKS", (lambda analysis: [finding],))
    lines = sidecar("inspect", eventful_run(tmp_path), columns=40).stdout.splitlines()
    at = lines.index(f"    {code}")
    assert (lines[at - 1], lines[at + 1]) == ("  Fix: Call `a()`, and run:", "  Then train.")
    assert f"<pre>{code}</pre>" in open_run(tmp_path).report().read_text()
