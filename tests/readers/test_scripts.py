"""The demo, the analysis scripts and the readers' benchmark, run as a user would."""

import subprocess
import sys
from pathlib import Path

import pytest

from sidecar.readers import open_run
from tests.environment import ROOT
from tests.readers.synthetic import Builder, Signal, decaying


def script(name, *arguments):
    command = [sys.executable, ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("run"), world_size=2) as builder:
        for step, scale in ((0, 10), (10, 1)):
            for rank in (0, 1):
                grad = decaying(0.5, length=3, batch=3, scale=scale * (3 + rank))
                builder.record(step, Signal("rnn", "h", grad), rank=rank)
    return builder.path


def test_the_pandas_script_prints_the_jobs_last_gradient(run):
    lines = script("by_timestep_pandas.py", run).stdout.splitlines()
    assert "at step 10" in lines[0]
    # The ranks' norms are 9 and 12, so the job's is 15 / 2.
    assert [float(line.split()[1]) for line in lines[-3:]] == [1.88, 3.75, 7.5]


def test_the_pandas_script_shows_nans_and_passes_over_a_model_without_the_signal(tmp_path):
    with Builder(tmp_path) as builder:
        builder.record(0, Signal("rnn", "gate.f", decaying(1.0, 3)), model="Gates")
        builder.record(0, Signal("cell", "output.1", decaying(1.0, 3, scale=float("nan"))))
    result = script("by_timestep_pandas.py", tmp_path)
    assert [line.split()[1] for line in result.stdout.splitlines()[-3:]] == ["NaN"] * 3
    assert result.returncode == 0


def test_the_arrow_script_prints_each_ranks_peak(run):
    assert script("peaks_arrow.py", run).stdout.splitlines() == [
        "'Net' 'rnn' rank 0: peak 9.00e+01, 0 not finite",
        "'Net' 'rnn' rank 1: peak 1.20e+02, 0 not finite",
    ]


@pytest.mark.parametrize("name", ["by_timestep_pandas.py", "peaks_arrow.py"])
def test_the_scripts_explain_bad_input(name, run, tmp_path):
    assert "is not a run" in script(name, tmp_path).stderr
    assert "has no c. Choose with --signals" in script(name, run, "--signals", "c").stderr


def test_the_benchmark_runs():
    result = script("benchmarks/readers.py", "--rows", "64000")
    assert result.returncode == 0, result.stderr
    assert "report, 64,000 rows" in result.stdout


@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="the demo would install .venv")
def test_the_demo_shows_a_finding_its_fix_and_the_two_compared(tmp_path):
    command = [ROOT / "scripts" / "demo", "demo", "--steps", "41"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    before, after = (open_run(tmp_path / "demo" / name).diagnose() for name in ("before", "after"))
    assert (before.steps, before.world_size, before.findings[0].code) == (5, 2, "vanishing")
    assert {finding.level for finding in after.findings} == {"note"}
    assert "gone vanishing" in output and "demo/comparison.html" in output.splitlines()[-1]
