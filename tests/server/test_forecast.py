"""The line that says how fast a run grows."""

import contextlib
import re
from collections import Counter

import numpy as np
import pytest

from sidecar.server.forecast import RecordRate, forecast
from sidecar.store.entries import Item, Sealed
from sidecar.store.writer import Writer
from tests.client.fakes import make_record
from tests.store.building import stored, usual


@pytest.mark.parametrize(
    ("table", "free", "rest"),
    [
        ("stats", 10**12, ""),
        ("stats", 36e9, ", which fills the 36 GB left on its disk in 4 days. Raise --every"),
        ("tensors", 18e7, ", which fills the 180 MB left on its disk in 30 minutes. Leave out --t"),
    ],
)
def test_advice_is_given_if_a_week_would_fill_the_disk(table, free, rest):
    line = forecast(Counter({table: 10**6}), 10, free)
    assert line.startswith(f"the run will grow by about 360 MB an hour{rest}")
    assert ("fills" in line) == bool(rest)


def test_the_pace_is_one_ranks_once_it_has_run_a_while():
    pace = RecordRate()
    pace.note(usual(rank, 2, step) for step in range(3) for rank in range(2))
    assert pace.seconds() is None
    pace.note(usual(rank, 2, step) for step in range(3, 10) for rank in range(2))
    assert pace.seconds() == pytest.approx(10)  # these steps are a second apart


def test_the_bytes_are_those_that_the_files_will_take(tmp_path):
    chance = np.random.default_rng(0)
    with contextlib.closing(Writer(tmp_path)) as writer:
        for step in range(20):
            record = make_record(step, {"h": chance.standard_normal((100, 1, 4))})
            writer.append([stored(0, 1, *record), Item(Sealed(0, "Net", step))])
            if step == 9:
                writer.checkpoint()
        expected = writer.bytes_written().total()
        writer.checkpoint(finished=True)
    real = sum(path.stat().st_size for path in tmp_path.glob("*/part-00000[12].parquet"))
    assert expected == pytest.approx(real, rel=0.1)


def test_a_run_says_it_once(rig):
    launcher = rig.launch()
    for order in ("steps 0 10", "acked", "steps 10 20"):
        launcher.do(order)
    assert launcher.finish() == 0
    assert len(re.findall(r"will grow by about [\d.]+ MB an hour", launcher.said_in_full)) == 1
    assert "will grow" not in launcher.said and "20 steps stored" in launcher.said
