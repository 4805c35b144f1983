"""Disk and shared memory run out; records outgrow the ring; folders and rings are contested."""

import os
import signal
import struct

import numpy as np
import pytest

from sidecar.protocol import ring
from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, events, read, wait_for
from tests.store.test_snapshot import command


def fill(path):
    with open(path, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))


@pytest.fixture
def disk(rig):
    place = rig.folder / "disk"
    place.mkdir()
    _, root = rig.private_mount(place, "16m")
    disk = root / place.relative_to("/")
    rig.run = disk / "run"
    return disk


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_a_full_disk_acknowledges_nothing_until_it_has_room(rig, disk, road):
    rig.set(ring_mb=1)
    sidecar = rig.serve()
    rank = rig.rank(within=rig.without_shared_memory() if road == "socket" else ())
    rank.do("steps 0 3")
    rank.do("acked")
    fill(disk / "filler")
    dropped = rank.do("steps 3 30 100000")
    wait_for(lambda: "No space left on device" in sidecar.said)
    assert dropped == list(range(10, 30))
    assert accounts(rig.run) == ([0, 1, 2], {})

    (disk / "filler").unlink()
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run) == (list(range(10)), dict.fromkeys(dropped, "ring_full"))
    assert len(events(rig.run, "disk_full")) == 1


def test_a_disk_that_stays_full_leaves_a_run_to_recover(rig, disk):
    rig.set(close_wait=1.5)
    sidecar, rank = rig.serve(), rig.rank()
    rank.do("steps 0 3")
    rank.do("acked")
    fill(disk / "filler")
    rank.do("steps 3 5 100000")
    assert rank.finish() == 0
    assert "2 of 5 steps were not delivered" in rank.said and "No space left" in rank.said
    assert sidecar.stop() == 1
    assert "sidecar recover" in sidecar.said and "Traceback" not in sidecar.said
    assert accounts(rig.run) == ([0, 1, 2], {})

    (disk / "filler").unlink()
    assert command("recover", rig.run)[0] == 0
    assert open_snapshot(rig.run).state == "finished" and accounts(rig.run) == ([0, 1, 2, 3, 4], {})


def test_eight_ranks_leave_much_of_dockers_64_mb_of_shared_memory(rig):
    rig.set(ring_mb=256)
    within, root = rig.private_mount("/dev/shm", "64m")
    sidecar = rig.serve(within=within)
    ranks = [rig.rank(rank, 8, within=within) for rank in range(8)]
    space = os.statvfs(root / "dev/shm")
    assert len(os.listdir(root / "dev/shm")) == 8 and space.f_bavail * space.f_frsize > 20 << 20
    assert [rank.do("steps 0 10 100000") for rank in ranks] == [[]] * 8
    assert [rank.finish() for rank in ranks] == [0] * 8 and sidecar.stop() == 0
    assert set(read(rig.run, "aggregate")["ranks"].to_pylist()) == {8}
    assert accounts(rig.run, 7) == (list(range(10)), {}) and not os.listdir(root / "dev/shm")


def test_full_shared_memory_sends_records_through_the_socket(rig):
    within, root = rig.private_mount("/dev/shm", "2m")
    fill(root / "dev/shm/filler")
    rank = rig.rank(out=rig.run, within=within)
    assert rank.do("steps 0 10 100000") == [] and rank.finish() == 0
    assert "no shared memory" in rank.said and events(rig.run, "no_shared_memory")
    assert accounts(rig.run) == (list(range(10)), {})
    assert os.listdir(root / "dev/shm") == ["filler"]


@pytest.mark.parametrize("road", ["ring", "socket"])
def test_records_larger_than_the_ring_arrive_whole_and_in_order(rig, road):
    rig.set(ring_mb=1)
    sidecar = rig.serve()
    rank = rig.rank(within=rig.without_shared_memory() if road == "socket" else ())
    for order in ("steps 0 2", "steps 2 4 3000000", "steps 4 6"):
        assert rank.do(order) == []
    sidecar.stop(signal.SIGKILL)
    assert rank.do("steps 6 7 3000000") == []
    sidecar = rig.serve()
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run) == (list(range(7)), {})
    tensors = read(rig.run, "tensors").to_pandas().query("site == 'pad'")
    assert list(tensors.step) == [2, 3, 6]
    for step, values in zip(tensors.step, tensors["values"], strict=True):
        assert np.array_equal(values, np.arange(step, step + 750_000))


def test_a_large_record_that_dies_with_its_rank_is_a_dropped_step(rig):
    rig.set(ring_mb=1)
    sidecar, rank = rig.serve(), rig.rank()
    rank.do("steps 0 1")
    rank.do("acked")
    sidecar.send_signal(signal.SIGSTOP)
    assert rank.do("steps 1 2 30000000") == [] and rank.do("steps 2 3") == []
    rank.stop(signal.SIGKILL)
    sidecar.send_signal(signal.SIGCONT)
    assert sidecar.stop() == 0
    assert accounts(rig.run) == ([0, 2], {1: "rank_lost"})


def test_a_second_sidecar_gets_neither_the_folder_nor_the_socket(rig):
    sidecar, rank = rig.serve(), rig.rank()
    other = rig.address + "2"
    status, output = rig.sidecar("serve", "--out", rig.run, "--bind", other)
    assert status == 1 and "another sidecar is already writing" in output
    status, output = rig.sidecar("run", "--out", rig.run, "--resume", "--", "true")
    assert status == 1 and "another sidecar is already writing" in output
    status, output = rig.sidecar("serve", "--out", "elsewhere", "--bind", rig.address)
    assert status == 1 and "another process is listening" in output
    assert not (rig.folder / "elsewhere").exists()
    rank.do("steps 0 3")
    assert rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run) == ([0, 1, 2], {})


def test_rings_of_dead_jobs_are_swept_and_no_others(rig):
    nowhere = rig.address + "-nowhere"
    empty, stale, fresh, alive = (rig.rank(connect=nowhere) for _ in range(4))
    for rank in (stale, fresh, alive):
        rank.do("steps 0 1")
    for rank in (empty, stale, fresh):
        rank.stop(signal.SIGKILL)
    assert stale.ring.exists()
    with stale.ring.open("r+b") as file:  # as if it had died long ago
        file.seek(8 * ring.BEAT)
        file.write(struct.pack("Q", 1))
    assert rig.serve().stop() == 0
    assert [rank.ring.exists() for rank in (empty, stale, fresh, alive)] == [0, 0, 1, 1]
    assert read(rig.run, "steps").num_rows == 0
