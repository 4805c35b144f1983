"""A user's mistake gets one line. A bug keeps its traceback."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sidecar.cli.main import main
from sidecar.store import snapshot
from sidecar.store.writer import Writer
from tests.store.building import build_usual_run


def error_of(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert isinstance(result.exception, SystemExit) and result.exit_code == 1
    return result.stderr


def crashed_run(path):
    Writer(build_usual_run(path, ranks=1, steps=1)).close()
    return path


def test_a_missing_run(tmp_path):
    assert "does not exist" in error_of("verify", tmp_path / "none")


def test_a_damaged_file(tmp_path):
    (crashed_run(tmp_path) / "steps/part-000001.parquet").write_bytes(b"not Parquet")
    assert "part-000001.parquet is damaged" in error_of("recover", tmp_path)


def test_a_damaged_manifest(tmp_path):
    file = crashed_run(tmp_path) / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"created": "yesterday"}))
    assert "run.json is damaged" in error_of("recover", tmp_path)


def test_paths_that_are_not_utf8(tmp_path):
    odd = tmp_path / "a\udcff"
    assert "not valid UTF-8" in error_of("run", "--out", odd, "--", "true")
    assert "not valid UTF-8" in error_of("serve", "--out", tmp_path, "--bind", f"ipc://{odd}")
    build_usual_run(tmp_path / "run", ranks=1, steps=1).rename(odd)
    assert "not valid UTF-8" in error_of("verify", odd)


def test_a_bug_is_not_taken_for_a_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "read_manifest", lambda path: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        CliRunner().invoke(main, ["verify", str(tmp_path)], catch_exceptions=False)


@pytest.mark.parametrize(("name", "unused"), [("control", "pyarrow"), ("recover", "pandas")])
def test_a_command_loads_only_the_libraries_that_it_uses(tmp_path, name, unused):
    run = crashed_run(tmp_path) if name == "recover" else build_usual_run(tmp_path, 1, 1)
    words = [sys.executable, "-X", "importtime", "-m", "sidecar", name, run]
    done = subprocess.run(words, capture_output=True, text=True)
    assert "Recovered" in done.stdout or "the run has finished" in done.stderr
    assert f" {unused}." not in done.stderr and " asyncio" not in done.stderr
