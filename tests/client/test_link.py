"""The link as the capture engine uses it."""

import json
import mmap
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from sidecar.client import open_link
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.store.snapshot import open_snapshot
from tests.client.fakes import make_record, send
from tests.client.rig import FAKE_RANK, accounts, events, private_sidecars, read, wait_for


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv("GRAD_SIDECAR_CLOSE_WAIT", "60")
    monkeypatch.setenv("GRAD_SIDECAR_RING_MB", "1")


def link_to(run, **more):
    return open_link(Destination(out=str(run), **more), RecordConfig(every=1))


@pytest.mark.parametrize(
    ("where", "complaint"),
    [
        ({}, "either out="),
        ({"out": "a", "connect": "ipc://b"}, "not both"),
        ({"out": ""}, "out is empty"),
        ({"out": "a", "key": "k"}, "a key goes with connect="),
        ({"out": "a", "job": ""}, "job's name"),
        ({"out": "a", "on_full": "wait"}, "'drop' or 'block'"),
        ({"out": "/proc/no/run"}, "cannot write a run to /proc/no/run"),
        ({"out": __file__}, "it is a file"),
        ({"connect": "node:1"}, "bad address"),
        ({"connect": "tcp://node:1"}, "needs a key"),
        ({"connect": "tcp://127.0.0.1:1", "key": "missing"}, "cannot read the key"),
        ({"connect": "ipc://b", "resume": True}, "resume goes with out="),
    ],
)
def test_wrong_arguments_raise_at_once(tmp_path, monkeypatch, where, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, OSError), match=complaint):
        open_link(Destination(**where), RecordConfig())
    assert not list(tmp_path.iterdir())


def test_slots_drops_and_events_are_in_files_when_close_returns(rig, capsys):
    link, calls = link_to(rig.run), []
    link.event("sites", {"model": "Net", "sites": ["<b>"]})
    slots = [send(link, step, commit=False) for step in range(4)]
    assert all(np.frombuffer(s.payload, "u1").ctypes.data % 64 == 0 and s.in_ring for s in slots)
    assert np.frombuffer(link.ring, "u1").ctypes.data % mmap.PAGESIZE == 0
    slots[0].commit()
    slots[1].abandon("é" * 500)
    slots[1].commit()  # too late: it is a dropped step
    link.drop("Net", 4, 4, 0, "early_forward")
    assert link.reserve(replace(make_record(5, {})[0], size=2**30 + 8)) is None
    link.before_wait = slots[2].commit
    link.before_unmap = lambda: calls.append(link.ring.closed)
    link.close()
    link.close()
    assert calls == [False] and link.ring is None and send(link, 6) is None

    assert not private_sidecars(rig.run) and open_snapshot(rig.run).state == "finished"
    assert sorted(pd.read_parquet(rig.run / "steps").step) == list(range(6))
    reasons = {1: "é" * 100, 3: "unfinished_at_close", 4: "early_forward", 5: "too_large"}
    assert accounts(rig.run) == ([0, 2], reasons)
    assert events(rig.run, "sites")[0]["sites"] == ["<b>"]
    assert "over 1 GiB" in capsys.readouterr().err
    assert json.loads((rig.run / "run.json").read_text())["settings"]["every"] == 1


def test_two_links_and_many_threads_share_a_folder_and_a_later_run_needs_resume(rig):
    links = [link_to(rig.run, job="a", on_full="block") for _ in range(2)]

    def work(n):
        for step in range(50):
            send(links[n % 2], step, model=f"Net{n}", pad=50_000)

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    links[0].close()
    assert open_snapshot(rig.run).state == "live"
    links[1].close()
    assert accounts(rig.run) == (list(range(50)) * 4, {})

    with pytest.raises(ValueError, match=r"already holds a run.*resume=True"):
        link_to(rig.run)
    with pytest.raises(ValueError, match="job 'a' and not 'b'"):
        link_to(rig.run, resume=True, job="b")
    link = link_to(rig.run, resume=True)
    send(link, 50)
    link.close()
    assert accounts(rig.run, attempt=1) == ([50], {})


def test_the_rank_is_looked_up_at_the_first_step(rig, monkeypatch):
    link = link_to(rig.run)
    link.event("sites", {}, step=0)  # as from a forward pass before init_process_group
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    send(link, 0)
    link.close()
    assert accounts(rig.run, rank=2) == ([0], {}) and events(rig.run, "sites")[0]["rank"] == 2


def test_a_waiting_rank_polls_less_and_less(rig, monkeypatch):
    link = open_link(Destination(connect=rig.address, on_full="block"), RecordConfig())
    naps = []

    def sleep(timeout):
        naps.append(timeout)
        if sum(naps) > 60:
            link._sender.refusal = "enough"

    link._sender._replies = SimpleNamespace(get=sleep)
    clock = SimpleNamespace(monotonic=lambda: sum(naps), time=time.time)
    for module in ("link", "sender"):
        monkeypatch.setattr(f"sidecar.client.{module}.time", clock)
    assert send(link, 0, pad=500_000) and not naps
    assert send(link, 1, pad=500_000) is None
    assert naps == sorted(naps) and naps[0] < 0.002 and naps[-1] == 0.25 and len(naps) < 300
    link.close()


def test_a_waiting_rank_is_woken_by_its_acknowledgement(rig, monkeypatch):
    monkeypatch.setattr("sidecar.client.sender.HEARTBEAT", 3600)
    link = link_to(rig.run, on_full="block")
    nap = link._sender.sleep
    monkeypatch.setattr("sidecar.client.sender._LONGEST_SLEEP", 60)
    link._sender.sleep = lambda started: nap(started - 3600)
    started = time.monotonic()
    assert all(send(link, step, pad=500_000) for step in range(5))
    assert time.monotonic() - started < 60
    link._sender.sleep = nap
    link.close()


def test_ranks_that_start_together_share_one_sidecar_and_keep_other_jobs_out(rig):
    where = json.dumps({"out": str(rig.run)})
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "WORLD_SIZE": 3}
    ranks = [rig.start(*FAKE_RANK, where, RANK=rank, **job) for rank in range(3)]
    for rank in ranks:
        rank.answer()
        rank.do("steps 0 2")
    assert len(private_sidecars(rig.run)) == 1
    stranger = rig.start(*FAKE_RANK, where, RANK=0, **job | {"MASTER_PORT": 2})
    assert stranger.finish() == 1 and "another job is already writing" in stranger.said
    assert [rank.finish() for rank in ranks] == [0, 0, 0]  # the one that started it leaves first
    assert open_snapshot(rig.run).state == "finished"
    assert set(read(rig.run, "aggregate")["ranks"].to_pylist()) == {3}
    assert open_snapshot(rig.run).manifest["job"] == "127.0.0.1:1"
    wait_for(lambda: not private_sidecars(rig.run))


FORKS = """
import multiprocessing, sys
from sidecar.client import open_link
from sidecar.protocol.launch import RecordConfig, Destination
from tests.client.fakes import send

def inherit():
    assert send(link, 99) is None
    link.close()

def open_own():
    send(open_link(Destination(out="child"), RecordConfig()), 7)

link = open_link(Destination(out="run"), RecordConfig())
send(link, 0)
for target in (inherit, open_own):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    assert child.exitcode == 0
send(link, 1)
assert "torch" not in sys.modules and "pyarrow" not in sys.modules
"""


def test_links_close_at_exit_and_forked_children_leave_their_parents_alone(rig):
    process = rig.start(sys.executable, "-W", "error::ResourceWarning", "-c", FORKS)
    assert process.finish() == 0, process.said
    assert process.said.count("\n") == 1 and "a forked process is not recorded" in process.said
    assert accounts(rig.run) == ([0, 1], {}) and accounts(rig.folder / "child") == ([7], {})
    assert not events(rig.folder / "child", "rank_lost")


AT_THE_TOP = """
import multiprocessing, time, pyarrow.parquet
from sidecar.client import open_link
from sidecar.protocol.launch import RecordConfig, Destination
from tests.client.fakes import send

link = open_link(Destination(out="run"), RecordConfig())

def work(started):
    started.set()
    time.sleep(120)

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    context.Process(target=work, args=[started], daemon=True).start()
    assert started.wait(60)
    send(link, 0)
    link.close()
    assert pyarrow.parquet.read_table("run/steps").num_rows == 1
"""


def test_a_spawned_worker_that_imports_the_scripts_watch_is_no_rank(rig):
    (rig.folder / "train.py").write_text(AT_THE_TOP)
    process = rig.start(sys.executable, "train.py")
    assert process.finish() == 0, process.said
    wait_for(lambda: not private_sidecars(rig.run))
    assert accounts(rig.run) == ([0], {}) and len(events(rig.run, "rank_joined")) == 1


def test_a_row_of_metrics_takes_six_python_calls(rig):
    link, calls = link_to(rig.run), []
    link.metrics("Net", 0, 0, 0, 1.0, 1.0)
    send(link, 0)
    sys.setprofile(lambda frame, event, _: calls.append(event))
    link.metrics("Net", 1, 1, 0, 1.0, 1.0)
    sys.setprofile(None)
    link.close()
    assert calls.count("call") == 6 and read(rig.run, "metrics").num_rows == 2
