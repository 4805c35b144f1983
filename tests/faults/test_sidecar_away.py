"""The sidecar is absent, late, stopped or slow. Training goes on, and every step is counted."""

import signal
import time

import pyarrow.parquet as pq
import pytest

from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, events, read, wait_for
from tests.faults.calm import assert_undisturbed

PAD = 100_000  # a ring of 1 MiB holds seven such records


@pytest.fixture(autouse=True)
def small_ring(rig):
    rig.set(ring_mb=1)


def assert_accounted(rig, steps, dropped):
    assert dropped, "the ring never filled"
    stored = [step for step in range(steps) if step not in dropped]
    assert accounts(rig.run) == (stored, dict.fromkeys(dropped, "ring_full"))
    # Whole steps: all of a stored one's rows, and none of a dropped one's.
    assert read(rig.run, "stats")["step"].to_pylist() == [s for s in stored for _ in range(7)]


def test_absent(rig):
    rig.set(close_wait=0.3)
    rank = rig.rank()
    assert rank.do(f"steps 0 30 {PAD}") == list(range(7, 30))
    assert rank.finish() == 0
    assert rank.said.count("dropping steps") == 1
    assert f"30 of 30 steps were not delivered: the sidecar at {rig.address}" in rank.said
    assert not rank.ring.exists()


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_late(rig, road):
    rank = rig.rank(within=rig.without_shared_memory() if road == "socket" else ())
    dropped = rank.do(f"steps 0 30 {PAD}")
    sidecar = rig.serve()
    rank.do("acked")
    assert rank.do(f"steps 30 35 {PAD}") == []
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert_accounted(rig, 35, dropped)


def test_stopped_for_longer_than_it_waits_for_a_rank(rig):
    rig.set(rank_wait=3)
    sidecar = rig.serve()
    rank = rig.rank(within=rig.without_shared_memory())
    rank.do(f"steps 0 2 {PAD}")
    rank.do("acked")
    sidecar.send_signal(signal.SIGSTOP)
    dropped = rank.do(f"steps 2 40 {PAD} 100")
    sidecar.send_signal(signal.SIGCONT)
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert_accounted(rig, 40, dropped)
    assert not events(rig.run, "rank_lost")


def test_stopped_until_after_the_rank_has_given_up(rig):
    rig.set(close_wait=0.3)
    sidecar, rank = rig.serve(), rig.rank()
    rank.do(f"steps 0 2 {PAD}")
    rank.do("acked")
    sidecar.send_signal(signal.SIGSTOP)
    dropped = rank.do(f"steps 2 20 {PAD}")
    assert rank.finish() == 0
    assert "18 of 20 steps were not delivered" in rank.said
    sidecar.send_signal(signal.SIGCONT)
    assert sidecar.stop() == 0
    assert_accounted(rig, 20, dropped)


def test_slow(rig):
    sidecar, rank = rig.serve(), rig.rank()
    rank.tell(f"steps 0 400 {PAD} 2")
    for _ in range(6):
        sidecar.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        sidecar.send_signal(signal.SIGCONT)
        time.sleep(0.02)
    dropped = rank.answer()
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert_accounted(rig, 400, dropped)


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_block_loses_nothing_and_says_why_it_waits(rig, road):
    rank = rig.rank(on_full="block", within=rig.without_shared_memory() if road == "socket" else ())
    rank.tell(f"steps 0 40 {PAD}")
    wait_for(lambda: "waiting, because on_full is 'block'" in rank.said)
    assert "does not answer" in rank.said
    sidecar = rig.serve()
    assert rank.answer() == []
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run) == (list(range(40)), {})


def test_block_also_waits_at_exit(rig):
    rig.set(close_wait=0.1)
    rank = rig.rank(on_full="block")
    rank.do("steps 0 3")
    rank.stdin.close()
    wait_for(lambda: "waiting, because" in rank.said)
    sidecar = rig.serve()
    assert rank.wait(120) == 0 and sidecar.stop() == 0
    assert accounts(rig.run)[0] == [0, 1, 2]


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_a_sidecar_that_is_stopped_cleanly_and_served_again_changes_no_table(rig, road):
    rig.set(ring_mb=16)
    within = rig.without_shared_memory() if road == "socket" else ()
    sidecar, ranks = rig.serve(), [rig.rank(rank, 2, within=within) for rank in range(2)]
    for rank in ranks:
        rank.do("steps 0 1")
        rank.do("acked")
    ranks[0].do("steps 1 3")
    sidecar.send_signal(signal.SIGINT)
    steps = 3
    while sidecar.poll() is None:  # whenever it stops, rank 0 is ahead
        assert ranks[0].do(f"steps {steps} {steps + 1} 0 20") == []
        assert ranks[1].do(f"steps {steps - 2} {steps - 1}") == []
        steps += 1
    assert sidecar.returncode == 0 and open_snapshot(rig.run).state == "finished"
    assert events(rig.run, "sidecar_stopped")[0]["ranks_still_running"] == [0, 1]
    ranks[1].do(f"steps {steps - 2} {steps}")
    sidecar = rig.serve()
    assert [rank.finish() for rank in ranks] == [0, 0] and sidecar.stop() == 0
    assert not events(rig.run, "late")
    assert_undisturbed(rig, 2, steps)


def test_a_rank_with_a_longer_backlog_catches_up_before_the_others_go_on(rig):
    rig.set(ring_mb=4, journal_mb=0.02)
    sidecar, ranks = rig.serve(), [rig.rank(rank, 2) for rank in range(2)]
    for rank, end in zip(ranks, (40, 1), strict=True):
        rank.do(f"steps 0 {end}")
        rank.do("acked")
    sidecar.send_signal(signal.SIGSTOP)
    for rank, first in zip(ranks, (40, 1), strict=True):
        rank.do(f"steps {first} 80")
    sidecar.send_signal(signal.SIGCONT)
    assert [rank.finish() for rank in ranks] == [0, 0] and sidecar.stop() == 0
    files = [pq.read_table(path) for path in open_snapshot(rig.run).files["steps"]]
    number = {(r["rank"], r["step"]): n for n, file in enumerate(files) for r in file.to_pylist()}
    assert number[1, 39] <= number[0, 41]
