"""A live run's folder is moved, deleted or emptied, and a new run takes its name."""

import os
import shutil
import signal

import pytest

from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, events, private_sidecars, wait_for
from tests.store.building import build_usual_run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def crashed_run(path):
    """A run that `recover` would change."""
    build_usual_run(path, 1, 2)
    with (path / "journal/log").open("ab") as log:
        log.write(b"torn")
    return contents(path)


@pytest.mark.parametrize("killed", [False, True])
def test_a_moved_run_goes_on_in_its_folder(rig, killed):
    launcher, moved = rig.launch(), rig.folder / "moved"
    launcher.do("everything 0 5")
    rig.run.rename(moved)
    newcomer = crashed_run(rig.run)
    launcher.do("everything 5 30")
    launcher.do("close")
    if killed:
        os.kill(*private_sidecars(rig.run), signal.SIGKILL)
    assert launcher.finish() == 0
    assert contents(rig.run) == newcomer
    assert open_snapshot(moved).state == "finished" and accounts(moved) == (list(range(30)), {})
    assert [event["from"] for event in events(moved, "folder_moved")] == [str(rig.run)]
    assert launcher.said.count("was moved") == 1 and f"30 steps stored in {moved}" in launcher.said


@pytest.mark.parametrize("remove", [shutil.rmtree, empty])
def test_a_deleted_run_is_reported_once_and_training_goes_on(rig, remove):
    launcher = rig.launch("--on-full", "block")
    launcher.do("everything 0 5")
    launcher.do("acked")
    remove(rig.run)
    newcomer = crashed_run(rig.run)
    assert launcher.do("steps 5 40 500000")  # more than the ring holds, and yet it returns
    assert launcher.finish() == 0
    assert contents(rig.run) == newcomer and not launcher.ring.exists()
    assert launcher.said.count("was deleted while") == 1 and "Traceback" not in launcher.said
    assert "0 steps stored, 40 dropped" in launcher.said and "again" not in launcher.said


def test_serve_ends_when_its_folder_is_deleted(rig):
    sidecar, rank = rig.serve(), rig.rank()
    rank.do("steps 0 2")
    rank.do("acked")
    shutil.rmtree(rig.run)
    wait_for(lambda: "the run's folder was deleted. Training goes on" in rank.said)
    assert sidecar.stop() == 1 and rank.finish() == 0 and not rig.run.exists()
    assert sidecar.said.count("\n") == 1 and "was deleted" in sidecar.said
