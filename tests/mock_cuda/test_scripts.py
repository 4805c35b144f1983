"""The commands around the GPU tests: `pytest --mock-cuda`, scripts/check-gpu and the benchmark."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest

from sidecar.protocol.settings import ring_bytes
from tests.environment import ROOT
from tests.mock_cuda import loading


@pytest.mark.mock_cuda
def test_check_gpu_runs_to_its_end():
    command, env = [ROOT / "scripts/check-gpu", "--quick"], os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = done.stdout.partition("Summary")[2]
    assert "Test device" in summary and summary.count(": passed**") == 3
    assert "| the baseline" in summary and "| Peak memory" in summary


def test_check_gpu_names_what_failed_and_what_ran_out_of_time(monkeypatch, capfd):
    main = runpy.run_path(ROOT / "scripts/check_gpu.py")["main"]
    names, stage = main.__globals__, main.__globals__["Stage"]
    names["describe_machine"] = lambda: "A card"
    names["STAGES"] = [
        stage("one", 60, ["-c", "print('noise\\nFAILED test_a\\n1 failed'); exit(1)"], []),
        stage("two", 1, ["-c", "import time; time.sleep(60)"], []),
        stage("three", 60, ["-c", "print('2 passed')"], []),
    ]
    monkeypatch.setattr(sys, "argv", ["check-gpu"])
    assert main() == 1
    live, _, summary = capfd.readouterr().out.partition("Summary")
    assert "noise" in live and "noise" not in summary and "FAILED test_a\n1 failed" in summary
    assert all(text in summary for text in ("one: FAILED", "two: RAN OUT OF TIME", "three: passed"))


def test_the_benchmarks_tensors_fit_in_the_ring_however_fast_a_step_is(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    script = runpy.run_path(ROOT / "scripts/benchmarks/timing.py")
    for shape in sys.modules["rows"].SHAPES:
        timesteps, batch, _, hidden = shape
        bench = script["Bench"](script["TENSORS"], shape, "meta", "")
        warm_up, steps = bench.plan(0.1, step_seconds=1e-6)
        record = 2 * 4 * timesteps * batch * hidden  # h and c, in float32
        assert steps > 1 and (steps + warm_up) * record < ring_bytes(tensors=True)


def test_without_a_compiler_there_is_one_skip_and_in_ci_an_error(tmp_path):
    fresh = shutil.ignore_patterns("__pycache__", "test_*")
    shutil.copytree(ROOT / "tests/mock_cuda", tmp_path / "tests/mock_cuda", ignore=fresh)
    for name in ("conftest.py", "environment.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path / "tests")
    tests = "import pytest\npytestmark = pytest.mark.cuda\ndef test_a(): 1/0\ndef test_b(): 1/0"
    (tmp_path / "tests/test_two.py").write_text(tests)
    env = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": "", "CI": ""}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    env.pop(loading.VARIABLE, None)

    def run(**more):
        command = [sys.executable, "-m", "pytest", "--mock-cuda", "-m", "cuda", "-rs"]
        return subprocess.run(command, cwd=tmp_path, env=env | more, capture_output=True, text=True)

    developer, ci = run(), run(CI="true")
    assert developer.returncode == 0 and "1 skipped" in developer.stdout, developer.stdout
    assert "no cuda test was run: the test device needs" in developer.stdout
    assert ci.returncode != 0 and "CI may not skip" in ci.stderr
