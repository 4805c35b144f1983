"""`sidecar control`, against a real sidecar and ranks."""

import os
import re
import signal

import pytest

from sidecar.cli import control
from sidecar.store.writer import Writer
from tests.client.rig import accounts, events, read, wait_for
from tests.store.building import build_usual_run
from tests.store.test_snapshot import command


def change(rig, *options):
    status, output = command("control", rig.run, *options)
    assert status == 0 and output.count("\n") == 1, output
    step = int(re.match(r"From step (\d+) of Net: ", output)[1])
    wait_for(lambda: passed(rig, step))
    return step


def passed(rig, step):
    rows = read(rig.run, "metrics").to_pandas()
    return rows[rows.step > step]["rank"].nunique() == 2


def test_a_change_applies_from_one_step_on_all_hosts_and_survives_the_sidecar(rig):
    rig.use_tcp()
    sidecar = rig.serve("--max-size", "2 gb")
    ranks = [rig.rank(0, 2), rig.rank(1, 2, within=rig.without_shared_memory())]
    for rank in ranks:
        rank.tell("train 0 40")
    wait_for(lambda: passed(rig, 40))
    first = change(rig, "--every", "3", "--signals", "h,gates", "--tensors")
    sidecar.stop(signal.SIGKILL)
    sidecar = rig.serve()
    now = "--every 3 --signals h,gates --tensors --max-size 2GB\n"
    assert command("control", rig.run) == (0, now)
    assert command("control", rig.run, "--signals", "typo")[0] == 2
    second = change(rig, "--pause")
    for rank in ranks:
        assert rank.do("acked") == [
            [0, 1, ["state"], False, False, 1],
            [first, 3, ["h", "gates"], True, False, 1],
            [second, 3, ["h", "gates"], True, True, 1],
        ]
    assert [rank.finish() for rank in ranks] == [0, 0] and sidecar.stop() == 0
    expected = [step for step in range(second) if step < first or step % 3 == 0]
    assert accounts(rig.run, 0) == accounts(rig.run, 1) == (expected, {})
    changed = events(rig.run, "settings_changed")
    assert [(each["step"], each["cause"]) for each in changed] == [
        (first, "control"),
        (second, "control"),
    ]
    assert sorted(os.listdir(rig.run / "journal")) == ["lock", "log"]


def test_a_rank_that_cannot_be_reached_is_named(rig):
    rig.serve()
    ranks = [rig.rank(rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.tell("train 0 40")
    wait_for(lambda: passed(rig, 5))
    ranks[1].send_signal(signal.SIGSTOP)
    status, output = command("control", rig.run, "--every", "2")
    assert status == 0 and output.endswith("and change when they are: 1\n")


@pytest.mark.parametrize("state", ["finished", "crashed", "another user's"])
def test_a_job_that_is_gone_or_not_ours_is_left_alone(tmp_path, monkeypatch, state):
    monkeypatch.setattr(control, "_TAKE_WAIT", 0.1)
    build_usual_run(tmp_path, ranks=1, steps=1)
    if state != "finished":
        Writer(tmp_path).close()
    if state == "another user's":
        monkeypatch.setattr(os, "getuid", lambda: 12345)
    status, output = command("control", tmp_path, "--every", "1")
    assert status == 1 and ("Only its owner" if "user" in state else "no running job") in output
    assert sorted(os.listdir(tmp_path / "journal")) == ["lock", "log"]


def test_the_sidecar_takes_no_request_of_another_user(tmp_path, monkeypatch):
    writer = Writer(tmp_path)
    (tmp_path / "journal/request-a").write_bytes(b"{}")
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 12345)
        assert writer.folder.take_own_file("request-") is None
    assert writer.folder.take_own_file("request-") == ("a", b"{}")
    writer.close()
