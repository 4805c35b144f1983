"""Chosen = stored + dropped, in the tables and in what is printed, at the limits."""

import os
import signal
import struct
import time

from sidecar.protocol.ring import BEAT
from tests.client.rig import SIDECAR, accounts, events, private_sidecars, read
from tests.faults.test_resources import fill


def test_steps_of_models_beyond_the_limit_are_dropped_by_name(rig):
    launcher = rig.launch("--on-full", "block")
    assert [launcher.do(f"models 1030 {step}") for step in (0, 1)] == [6, 6]
    assert launcher.finish() == 0
    assert (
        "2048 steps stored" in launcher.said and "12 dropped (12 too_many_models)" in launcher.said
    )
    assert launcher.said.count("\n") < 6 and len(accounts(rig.run)[0]) == 2048
    dropped = read(rig.run, "steps").to_pandas().query("status == 'dropped'")
    assert set(dropped.model) == {f"M{number}" for number in range(1024, 1030)}


def test_steps_add_up_after_a_full_disk_and_recover(rig):
    rig.set(close_wait=0.3)
    place = rig.folder / "disk"
    place.mkdir()
    within, root = rig.private_mount(place, "16m")
    rig.run = place / "run"
    launcher = rig.launch(within=within)
    launcher.do("steps 0 3")
    launcher.do("acked")
    fill(filler := root / place.relative_to("/") / "filler")
    dropped = launcher.do("steps 3 50 100000")
    assert dropped and launcher.finish() == 0
    assert "3 steps stored" in launcher.said and " 47 dropped" in launcher.said
    assert "No space left" in launcher.said and "Traceback" not in launcher.said
    assert "sidecar recover" in launcher.said

    with launcher.ring.open("rb") as file:  # no other job's sidecar will take it for stale
        assert struct.unpack("Q", file.read(4096)[8 * BEAT :][:8])[0] > time.time() + 86400
    filler.unlink()
    assert rig.start(*within, *SIDECAR, "recover", rig.run).finish() == 0
    stored = list(range(dropped[0]))
    assert accounts(filler.with_name("run")) == (stored, dict.fromkeys(dropped, "ring_full"))
    assert not launcher.ring.exists()


def test_rows_that_a_full_ring_left_out_are_counted(rig):
    rig.set(ring_mb=1)
    launcher = rig.launch()
    [pid] = private_sidecars(rig.run)
    os.kill(pid, signal.SIGSTOP)
    launcher.do("metrics 0 5000")
    assert launcher.do("everything 5000 5001") == []  # metrics give way to records and incidents
    os.kill(pid, signal.SIGCONT)
    assert launcher.finish() == 0 and accounts(rig.run) == ([5000], {})
    kept, [gap] = read(rig.run, "metrics")["step"].to_pylist(), events(rig.run, "rows_omitted")
    assert kept == list(range(gap["first_step"])) and len(kept) > 1000
    assert (gap["table"], gap["last_step"], gap["count"]) == ("metrics", 5000, 5001 - len(kept))
    assert read(rig.run, "incidents")["file"].null_count == 0
