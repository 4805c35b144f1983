"""Runs that earlier releases wrote with train.py, and their tables as those releases read them.

Never write these fixtures again: they stand for the runs that users keep.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from sidecar.client import open_link
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.readers import open_run
from sidecar.store.schemas import FORMAT_VERSION
from sidecar.store.writer import Writer
from tests.client.fakes import send
from tests.client.rig import accounts
from tests.store.test_snapshot import command

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = {"4aaf1e2": 1, "e1b6a1b": 2}


def check_tables(path, commit, state, **filters):
    run = open_run(path)
    for file in (FIXTURES / commit / "expected").glob(f"{state}-*"):
        table, expected = file.stem.partition("-")[2], pd.read_parquet(file)
        if table != "events" or not filters:
            found = getattr(run, table)(**filters)[list(expected)]
            pd.testing.assert_frame_equal(found, expected, check_categorical=not filters)
    assert list(run.steps(**filters).approximate) == [False] * 3


@pytest.mark.parametrize("state", ["finished", "crashed"])
@pytest.mark.parametrize("commit", RELEASES)
def test_an_old_run_opens_whole_and_can_be_resumed(commit, state, tmp_path):
    path = shutil.copytree(FIXTURES / commit / state, tmp_path / "run")
    run = open_run(path)
    assert run.manifest["format_version"] == RELEASES[commit]
    assert (run.state == "finished") == (state == "finished")
    check_tables(path, commit, state)
    tensor = run.tensor("model.l0", "c", step=4)
    for name in ("verify", "inspect", "report"):
        assert command(name, path)[0] == 0

    link = open_link(Destination(out=str(path), job="test", resume=True), RecordConfig())
    send(link, 0)
    link.close()
    assert accounts(path, attempt=0) == ([0, 2, 4], {})
    assert accounts(path, attempt=1) == ([0], {})
    check_tables(path, commit, state, attempt=0)
    run = open_run(path)
    assert run.manifest["format_version"] == FORMAT_VERSION
    assert (run.tensor("model.l0", "c", step=4, attempt=0) == tensor).all()
    assert list(pd.read_parquet(path / "steps").approximate) == [False] * 4


def test_files_that_a_crash_left_while_adding_a_column_are_removed(tmp_path):
    old = FIXTURES / "e1b6a1b/finished"
    path = shutil.copytree(old, tmp_path / "run")
    Writer(path).close()
    shutil.copytree(old / "steps", path / "steps", dirs_exist_ok=True)
    assert command("recover", path)[0] == 0
    assert accounts(path) == ([0, 2, 4], {})
    assert list(pd.read_parquet(path / "steps").step) == [0, 2, 4]
