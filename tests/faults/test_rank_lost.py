"""A rank dies, lags or starts again."""

import os
import signal

from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, events, private_sidecars, read, wait_for
from tests.store.test_snapshot import command


def ranks_by_step(run):
    table = read(run, "aggregate")
    return dict(zip(table["step"].to_pylist(), table["ranks"].to_pylist(), strict=True))


def test_records_that_a_dead_rank_never_announced_are_stored(rig):
    sidecar = rig.serve()
    survivor, victim = rig.rank(0, 2), rig.rank(1, 2)
    rig.strays.append(victim.do("fork"))  # a worker that outlives it must not hide its death
    victim.do("steps 0 1")
    victim.do("acked")
    sidecar.send_signal(signal.SIGSTOP)
    victim.do("steps 1 5")
    assert victim.do("reserve 5")
    victim.do("steps 6 7")
    assert victim.stop(signal.SIGKILL) == -signal.SIGKILL
    sidecar.send_signal(signal.SIGCONT)
    survivor.do("steps 0 9")

    # Its death is known, so the aggregate does not wait out the two minutes.
    wait_for(lambda: 8 in ranks_by_step(rig.run))
    assert ranks_by_step(rig.run) == {0: 2, 1: 2, 2: 2, 3: 2, 4: 2, 5: 1, 6: 2, 7: 1, 8: 1}
    assert survivor.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run, 1) == ([0, 1, 2, 3, 4, 6], {5: "rank_lost"})
    assert [(lost["rank"], lost["step"]) for lost in events(rig.run, "rank_lost")] == [(1, 6)]
    assert not victim.ring.exists()


def test_a_rank_that_dies_before_the_sidecar_has_heard_of_it(rig):
    first = rig.rank(0, 2, out=rig.run)
    [pid] = private_sidecars(rig.run)
    os.kill(pid, signal.SIGKILL)
    first.do("steps 0 4")
    first.stop(signal.SIGKILL)
    wait_for(lambda: not private_sidecars(rig.run))
    assert command("recover", rig.run)[0] == 0
    assert accounts(rig.run) == ([0, 1, 2, 3], {})
    assert len(events(rig.run, "rank_lost")) == 1 and not first.ring.exists()


def test_a_silent_rank_on_another_host_is_lost_and_may_return(rig):
    rig.set(rank_wait=2)
    sidecar = rig.serve()
    near, far = rig.rank(0, 2), rig.rank(1, 2, within=rig.without_shared_memory())
    for rank in (far, near):
        rank.do("steps 0 1")
    far.do("acked")
    far.send_signal(signal.SIGSTOP)
    near.do("steps 1 3")
    wait_for(lambda: events(rig.run, "rank_lost") and 2 in ranks_by_step(rig.run))
    far.send_signal(signal.SIGCONT)
    far.do("steps 1 4")
    far.do("acked")
    assert near.finish() == 0 and far.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run, 1) == ([0, 1, 2, 3], {})
    assert [ranks_by_step(rig.run)[step] for step in (1, 2)] == [1, 1]
    late = [(event["rank"], event["step"]) for event in events(rig.run, "late")]
    assert {(1, 1), (1, 2)} <= set(late)
    assert events(rig.run, "rank_returned")[0]["rank"] == 1


def test_a_rank_that_never_comes_delays_the_aggregate_for_a_bounded_time(rig):
    rig.set(rank_wait=2)
    sidecar, rank = rig.serve(), rig.rank(0, 2)
    rank.do("steps 0 2")
    wait_for(lambda: ranks_by_step(rig.run) == {0: 1, 1: 1})
    assert open_snapshot(rig.run).state == "live"
    assert set(read(rig.run, "aggregate")["world_size"].to_pylist()) == {2}
    assert rank.finish() == 0 and sidecar.stop() == 0


def test_a_remote_rank_that_died_just_before_the_sidecar_stops_is_named(rig):
    sidecar = rig.serve()
    rank = rig.rank(within=rig.without_shared_memory())
    rank.do("steps 0 2")
    rank.do("acked")
    rank.stop(signal.SIGKILL)
    assert sidecar.stop() == 0
    assert accounts(rig.run) == ([0, 1], {})
    assert [lost["step"] for lost in events(rig.run, "rank_lost")] == [1]


def test_a_restart_is_a_new_attempt_and_another_job_is_refused(rig):
    sidecar = rig.serve()
    for restarts in range(2):
        told = {"TORCHELASTIC_RESTART_COUNT": restarts}
        # Rank 1 never reported in the first attempt, and is the first to in the second.
        for rank in (rig.rank(rank, 2, environment=told) for rank in ([0], [1, 0])[restarts]):
            rank.do(f"steps 0 {3 + restarts}")
            rank.do("acked")
            rank.stop(signal.SIGKILL)
    stranger = rig.rank(job="other", on_full="block")
    stranger.do("steps 0 2")
    assert stranger.finish() == 0 and sidecar.stop() == 0
    assert "holds job 'test', and not 'other'" in stranger.said
    assert "2 of 2 steps were not delivered" in stranger.said
    assert [refusal["reason"] for refusal in events(rig.run, "refused")] == ["job"]
    assert accounts(rig.run, 0, attempt=0)[0] == [0, 1, 2]
    assert accounts(rig.run, 1, attempt=0)[0] == []
    assert [accounts(rig.run, rank, attempt=1)[0] for rank in (0, 1)] == [[0, 1, 2, 3]] * 2
    assert read(rig.run, "steps").num_rows == 11
