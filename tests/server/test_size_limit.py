"""`--max-size`."""

import numpy as np
import pytest
from msgspec.structs import replace

from sidecar.protocol import notes
from sidecar.terms.errors import UsageError
from sidecar.terms.sizes import parse_max_size
from tests.client.rig import accounts, events, read, wait_for
from tests.server.simulation import folder_bytes, simulate, take

DAY = 24 * 3600 * 100  # steps of 10 ms


def test_a_week_stays_under_the_limit_and_every_day_is_there(tmp_path, capsys):
    incidents = []

    def add_incident(builder, member, step):
        if step > 6 * DAY and not incidents:
            incidents.append(step)
            note = notes.IncidentNote("Net", step, 1.0, 0, 0, "nonfinite", None, "full", None, "{}")
            take(builder, member, replace(note, size=800_000), bytes(800_000))

    peak = simulate(tmp_path, 6_000_000, 7 * DAY, rows=20, each_commit=add_incident)
    assert 4.5e6 < peak <= 6e6
    stored, dropped = accounts(tmp_path)
    assert not dropped and accounts(tmp_path, 1) == (stored, {})
    for steps in (np.array(stored), read(tmp_path, "metrics")["step"].to_numpy()):
        assert np.bincount(steps // DAY, minlength=7).all()
    assert read(tmp_path, "incidents")["file"].null_count == 0 and incidents
    changes = events(tmp_path, "settings_changed")
    assert [each["every"] for each in changes] == [20 << n for n in range(len(changes))]
    said = capsys.readouterr().err
    assert "of its --max-size of 6 MB, so it now records one step in 20," in said


def test_a_run_that_fills_its_limit_within_a_second_stays_under_it(tmp_path):
    assert simulate(tmp_path, 500_000, 10**6, step_seconds=0.002, rows=100) <= 500_000
    assert set(accounts(tmp_path)[1].values()) == {"max_size"}


def test_a_real_job_is_told_to_record_less_and_its_counts_agree(rig):
    sidecar, rank = rig.serve("--max-size", "500kB"), rig.rank()
    rank.tell("train 0 1")
    wait_for(lambda: len(events(rig.run, "settings_changed")) > 1)
    assert rank.do("acked")[1][1] > 1 and rank.finish() == 0 and sidecar.stop() == 0
    assert accounts(rig.run)[0] and folder_bytes(rig.run) <= 500_000
    assert "so it now records one step in" in sidecar.said


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GB", 2e9),
        (" 2 g ", 2e9),
        ("1.5GiB", 1.5 * 2**30),
        (10**6, 1e6),
        (2e9, 2e9),
        ("None", None),
    ],
)
def test_sizes(given, size):
    assert parse_max_size(given) == size


@pytest.mark.parametrize("given", ["2", "", "-1GB", "2 GBs", "nan", "1e400", True])
def test_wrong_sizes(given):
    with pytest.raises(UsageError, match="2GB"):
        parse_max_size(given)


def test_the_default_holds_unless_every_is_given():
    assert (parse_max_size("auto"), parse_max_size("auto", has_every=True)) == (10e9, None)
