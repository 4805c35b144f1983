"""Runs as they arrive on another machine: littered, partly copied, edited, or still growing."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sidecar.cli.main import main
from sidecar.readers import open_run
from sidecar.store.writer import Writer
from tests.client.rig import rig  # noqa: F401
from tests.store.building import build_usual_run


def sidecar(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(tmp_path):
    return build_usual_run(tmp_path / "run", ranks=1, steps=2)


def test_what_file_managers_leave_is_no_damage_but_another_table_file_is(run):
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._part-000001.parquet", ".nfs0001"):
        (run / "stats" / name).write_bytes(b"litter")
    assert sidecar("verify", run)[0] == 0
    (run / "stats/mine.parquet").touch()
    status, output = sidecar("verify", run)
    assert status == 1 and "mine.parquet is not part of the run" in output


@pytest.mark.parametrize("has_crashed", [False, True])
@pytest.mark.parametrize("lost", ["stats/part-000001.parquet", "journal/log"])
def test_recover_names_what_a_partial_copy_lacks_and_changes_nothing(run, has_crashed, lost):
    if has_crashed:
        Writer(run).close()
    (run / lost).unlink()
    before = contents(run)
    status, output = sidecar("recover", run)
    assert status == 1 and lost in output and contents(run) == before


ALLOWED = {  # of the values below, those that each field of run.json may have
    "format_version": [],
    "id": ["text"],
    "created": ["text"],
    "job": [None, "text"],
    "command": [None],
    "settings": [{"a": [1]}],
    "versions": [{"a": [1]}],
    "started_by": [None, {"a": [1]}],
    "rules": [None, [1], {"a": [1]}],
}


@pytest.mark.parametrize("value", [[1], 5, None, "text", {"a": [1]}])
def test_a_wrong_type_in_the_manifest_is_named(run, value):
    manifest = json.loads((run / "run.json").read_text())
    assert set(manifest) <= set(ALLOWED)
    for field, allowed in ALLOWED.items():
        (run / "run.json").write_text(json.dumps(manifest | {field: value}))
        for command in ("verify", "inspect"):
            status, output = sidecar(command, run)
            if value in allowed:
                assert status == 0 and "2 steps" in output, (field, output)
            else:
                assert status == 1 and field in output.replace("format v", "format_v"), output


def test_a_copy_of_a_live_run_is_not_called_crashed(rig):  # noqa: F811
    server, rank = rig.serve(), rig.rank()
    rank.do("steps 0 3")
    rank.do("acked")
    copy = shutil.copytree(rig.run, rig.folder / "copy")
    assert open_run(copy).state == "copied" and "before the run had" in sidecar("verify", copy)[1]
    assert "crashed" not in sidecar("inspect", copy)[1] and len(open_run(copy).steps()) == 3
    server.kill()
    server.wait()
    assert open_run(rig.run).state == "crashed"
    assert open_run(shutil.copytree(rig.run, rig.folder / "later")).state == "crashed"


def test_a_relative_path_with_a_colon_is_no_uri(tmp_path):
    with contextlib.chdir(tmp_path):
        build_usual_run(type(tmp_path)("lr:0.1"), ranks=1, steps=2)
        assert len(open_run("lr:0.1").steps()) == 2
        for words in (["verify"], ["recover"], ["inspect"], ["report", "-o", "lr:0.1.html"]):
            assert sidecar(*words, "lr:0.1")[0] == 0


AS_ON_WINDOWS = """
import os, sys
import click._termui_impl, pandas, pyarrow.parquet  # these go by the name of the platform
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
for name in ("getuid", "fork", "pread", "posix_fallocate", "O_DIRECTORY", "fdatasync", "statvfs"):
    delattr(os, name)
from sidecar.cli.main import main
from sidecar.readers import open_run
print(len(open_run(sys.argv[1]).steps()))
for words in (["--help"], ["inspect", sys.argv[1]], ["verify", sys.argv[1]]):
    main(words, standalone_mode=False)
"""


def test_reading_needs_nothing_that_only_unix_has(run):
    Writer(run).close()
    done = subprocess.run(
        [sys.executable, "-c", AS_ON_WINDOWS, run], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith("2\n"), done.stderr
