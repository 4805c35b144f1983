"""Runs and ranks of commit 4aaf1e2, the release of format 1, which is taken from git's history."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from sidecar.readers import open_run
from tests.client.rig import ROOT, Rig, accounts, rig, wait_for  # noqa: F401
from tests.store.test_snapshot import command

COMMIT = "4aaf1e2"
TRAIN = (sys.executable, Path(__file__).with_name("train.py"))
OLD_TABLES = ("stats", "aggregate", "steps", "events")
SAVE_TABLES = f"""
from sidecar.readers import open_run
for state in ("finished", "crashed"):
    for table in {OLD_TABLES}:
        getattr(open_run(state), table)().to_parquet(f"{{state}}-{{table}}")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder to put on PYTHONPATH."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks commit {COMMIT}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    """A folder with a finished run, a crashed one, and their tables as that release reads them."""
    folder = tmp_path_factory.mktemp("written")
    with contextlib.closing(Rig(folder)) as old:
        old.environment["PYTHONPATH"] = str(release)
        finished = old.start(*TRAIN, "out=finished")
        old.run = folder / "crashed"
        server, rank = old.serve(), old.start(*TRAIN, f"connect={old.address}", "hang")
        wait_for(lambda: len(open_run(old.run).steps()) == 3)
        server.kill(), rank.kill(), server.wait()
        assert finished.wait(120) == 0, finished.said
        reader = old.start(sys.executable, "-c", SAVE_TABLES)
        assert reader.wait(120) == 0, reader.said
    return folder


def same_gradients(run, attempt, expected):
    """Whether an attempt holds the rows and tensors of the old release's own run."""
    ours = run.stats(attempt=attempt).assign(attempt=0)
    keys = ["step", "site", "signal", "t"]
    ours, theirs = (rows.sort_values(keys, ignore_index=True) for rows in (ours, expected.stats()))
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, rtol=1e-4, atol=1e-7)
    tensor = run.tensor("model.l0", "c", step=4, attempt=attempt)
    return tensor == pytest.approx(expected.tensor("model.l0", "c", step=4), abs=1e-6)


@pytest.mark.parametrize("state", ["finished", "crashed"])
def test_an_old_run_opens_whole_and_can_be_resumed(state, written, rig):  # noqa: F811
    shutil.copytree(written / state, rig.run)
    run = open_run(rig.run)
    assert (run.state, run.manifest["format_version"]) == (state, 1)
    for table in OLD_TABLES:
        expected = pd.read_parquet(written / f"{state}-{table}")
        assert len(expected)
        pd.testing.assert_frame_equal(getattr(run, table)(), expected)
    assert run.metrics().empty and run.incidents().empty and run.health().empty
    for name in ("verify", "inspect", "report"):
        assert command(name, rig.run)[0] == 0

    resumed = rig.start(*TRAIN, f"out={rig.run}", "resume")
    assert resumed.wait(120) == 0, resumed.said
    run = open_run(rig.run)
    assert (run.state, run.manifest["format_version"]) == ("finished", 2)
    assert accounts(rig.run, attempt=0) == accounts(rig.run, attempt=1) == ([0, 2, 4], {})
    assert list(pd.read_parquet(rig.run / "metrics").attempt) == [1] * 5
    for attempt in (0, 1):
        assert same_gradients(run, attempt, open_run(written / "finished"))


@pytest.mark.parametrize("is_remote", [False, True], ids=["ring", "socket"])
def test_an_old_rank_sends_to_a_new_sidecar(is_remote, release, written, rig):  # noqa: F811
    within = rig.without_shared_memory() if is_remote else ()
    server = rig.serve()
    rank = rig.start(*within, *TRAIN, f"connect={rig.address}", PYTHONPATH=release)
    assert rank.wait(120) == 0, rank.said
    assert server.stop() == 0
    run = open_run(rig.run)
    assert accounts(rig.run) == ([0, 2, 4], {}) and run.metrics().empty
    assert same_gradients(run, 0, open_run(written / "finished"))
