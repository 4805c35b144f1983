"""SIGKILL at any moment loses nothing while the ring has room, and changes no table."""

import os
import random
import signal
import time

import pytest

from sidecar.protocol.folder import is_live
from sidecar.store.snapshot import open_snapshot
from sidecar.store.tables import TABLES
from tests.client.rig import accounts, events, private_sidecars, read, wait_for
from tests.faults.calm import assert_has_everything, assert_undisturbed
from tests.store.test_snapshot import command


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_serve_killed_at_random_moments(rig, road):
    rig.set(journal_mb=0.05, ring_mb=8)
    rig.use_tcp()
    within = rig.without_shared_memory() if road == "socket" else ()
    chance = random.Random(road)
    sidecar = rig.serve()
    ranks = [rig.rank(rank, 2, within=within) for rank in range(2)]
    for first in range(0, 300, 100):
        for rank in ranks:
            rank.tell(f"everything {first} {first + 100} {chance.randrange(1, 6)}")
        time.sleep(chance.uniform(0.05, 0.5))
        assert sidecar.stop(signal.SIGKILL) == -signal.SIGKILL
        assert open_snapshot(rig.run).state == "crashed"
        sidecar = rig.serve()
        assert [rank.answer() for rank in ranks] == [[], []]
    assert [rank.finish() for rank in ranks] == [0, 0]
    assert sidecar.stop() == 0
    assert events(rig.run, "sidecar_restarted")
    assert_undisturbed(rig, 2, 300)
    assert_has_everything(rig, 2, 300)


@pytest.mark.parametrize("moment", ["a file is half written", "a file is not in the journal yet"])
def test_serve_killed_while_writing_files(rig, moment):
    rig.set(journal_mb=0.01)
    sidecar = rig.serve()
    ranks = [rig.rank(rank, 2) for rank in range(2)]

    def is_the_moment():
        if moment == "a file is half written":
            return (rig.run / "journal/scratch-stats").exists()
        return len(os.listdir(rig.run / "stats")) > len(open_snapshot(rig.run).files["stats"])

    steps, caught = 0, False
    while not caught:
        assert steps < 2000, "the sidecar was never caught in the act"
        for rank in ranks:
            assert rank.do(f"everything {steps} {steps + 20}") == []
        steps, deadline = steps + 20, time.monotonic() + 0.5
        while not caught and time.monotonic() < deadline:
            if is_the_moment():
                sidecar.send_signal(signal.SIGSTOP)
                os.waitpid(sidecar.pid, os.WUNTRACED)
                caught = is_the_moment()
                sidecar.send_signal(signal.SIGKILL if caught else signal.SIGCONT)
    sidecar.wait()
    assert is_the_moment()
    accounts(rig.run)  # the crashed run verifies as it is
    sidecar = rig.serve()
    assert [rank.finish() for rank in ranks] == [0, 0]
    assert sidecar.stop() == 0
    assert_undisturbed(rig, 2, steps)
    assert_has_everything(rig, 2, steps)


def test_the_launcher_restarts_its_sidecar(rig):
    launcher = rig.launch()
    for first in (0, 20):
        launcher.do(f"steps {first} {first + 20}")
        launcher.do("acked")
        [pid] = private_sidecars(rig.run)
        os.kill(pid, signal.SIGKILL)
    launcher.do("steps 40 60")
    assert launcher.finish() == 0
    assert len(events(rig.run, "sidecar_restarted")) == 2
    assert "starting it again" in launcher.said and "60 steps stored" in launcher.said
    assert_undisturbed(rig, 1, 60)


def test_the_launcher_finishes_a_run_whose_sidecar_and_rank_die_together(rig):
    launcher = rig.launch()
    [pid] = private_sidecars(rig.run)
    os.kill(pid, signal.SIGSTOP)
    launcher.do("everything 0 10")
    os.kill(launcher.rank_pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    assert launcher.wait(120) == 128 + signal.SIGKILL
    assert len(events(rig.run, "rank_lost")) == 1
    assert not launcher.ring.exists() and not private_sidecars(rig.run)
    assert_undisturbed(rig, 1, 10)
    assert_has_everything(rig, 1, 10)


def test_ranks_restart_the_sidecar_that_one_of_them_started(rig):
    ranks = [rig.rank(rank, 2, out=rig.run) for rank in range(2)]
    for rank in ranks:
        rank.do("steps 0 10")
        rank.do("acked")
    [pid] = private_sidecars(rig.run)
    os.kill(pid, signal.SIGKILL)
    for rank in ranks:
        rank.do("steps 10 20")
    assert [rank.finish() for rank in ranks] == [0, 0]
    assert events(rig.run, "sidecar_restarted")
    wait_for(lambda: not private_sidecars(rig.run))
    assert_undisturbed(rig, 2, 20)


def test_a_killed_launcher_leaves_a_sidecar_that_finishes_by_itself(rig):
    launcher = rig.launch()
    rig.strays.append(launcher.rank_pid)
    launcher.do("steps 0 5")
    assert launcher.stop(signal.SIGKILL) == -signal.SIGKILL
    launcher.do("steps 5 10")
    launcher.do("close")
    wait_for(lambda: not is_live(rig.run))
    assert_undisturbed(rig, 1, 10)


def test_a_crashed_run_reads_up_to_its_last_acknowledgement_and_recovers(rig):
    sidecar = rig.serve()
    ranks = [rig.rank(rank, 2) for rank in range(2)]
    for rank, end in zip(ranks, (6, 4), strict=True):
        rank.do(f"everything 0 {end}")
        rank.do("acked")
    assert open_snapshot(rig.run).state == "live"
    assert accounts(rig.run) == (list(range(6)), {})
    assert set(read(rig.run, "aggregate")["step"].to_pylist()) == {0, 1, 2, 3}
    status, output = command("recover", rig.run)
    assert status == 1 and "still writing" in output

    for process in (sidecar, *ranks):
        process.stop(signal.SIGKILL)
    before = {table: read(rig.run, table) for table in TABLES if table != "events"}
    assert all(map(len, before.values()))
    assert before["aggregate"]["ranks"].to_pylist() == [2] * 24 + [1] * 12
    status, output = command("verify", rig.run)
    assert status == 0 and "sidecar recover" in output

    status, output = command("recover", rig.run)
    assert status == 0 and "6 steps stored from 2 ranks" in output
    snapshot = open_snapshot(rig.run)
    assert snapshot.state == "finished" and not any(map(len, snapshot.tail.values()))
    assert all(read(rig.run, table).equals(rows) for table, rows in before.items())
    assert sorted(event["rank"] for event in events(rig.run, "rank_lost")) == [0, 1]
    assert "already finished" in command("recover", rig.run)[1]


def test_a_torn_journal_is_cut_back_and_the_rest_sent_again(rig):
    sidecar, rank = rig.serve(), rig.rank()
    rank.do("steps 0 5")
    rank.do("acked")
    sidecar.stop(signal.SIGKILL)
    log = rig.run / "journal/log"
    log.write_bytes(log.read_bytes() + log.read_bytes()[-1000:] + bytes(500))
    rank.do("steps 5 10")
    sidecar = rig.serve()
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert [event["bytes"] for event in events(rig.run, "journal_torn")] == [1500]
    assert_undisturbed(rig, 1, 10)


def test_a_journal_that_lost_acknowledged_records_says_so(rig):
    sidecar, rank = rig.serve(), rig.rank()
    for order in ("steps 0 5", "acked", "steps 5 6", "acked"):
        rank.do(order)
    sidecar.stop(signal.SIGKILL)
    log = rig.run / "journal/log"
    os.truncate(log, log.stat().st_size - 100)
    sidecar = rig.serve()
    rank.do("steps 6 8")
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert read(rig.run, "steps")["step"].to_pylist() == [0, 1, 2, 3, 4, 6, 7]
    status, output = command("verify", rig.run)
    assert status == 1 and "records_lost" in output and "chose 8 steps, but 7" in output
