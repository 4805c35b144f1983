"""`open_run`'s tables, against pandas reading the same folders with none of our code."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.readers import open_run
from sidecar.readers._data.select import Patterns
from sidecar.terms.signals import GROUPS, group_of
from tests.readers.synthetic import Builder, Signal, decaying

SITES = ["rnn.l0", "rnn.l0_reverse", "rnn.long", "[red]"]
SIGNALS = ["h", "c", "gate.f", "reach.h"]
SITE_CHOICES = {
    "rnn": SITES[:2],
    "rnn.l0": SITES[:1],
    "rnn.*": SITES[:3],
    "[red]": SITES[3:],
    "rnn.long, *_reverse": SITES[1:3],
}
SIGNAL_CHOICES = {"h": ["h"], "state": ["h", "c"], "*h": ["h", "reach.h"], "all": SIGNALS}
STEP_CHOICES = [
    (20, [20]),
    (np.int64(30), [30]),
    (25, []),
    ([], []),
    ([50, 0], [0, 50]),
    (np.array([10, 40]), [10, 40]),
    (range(10, 40), [10, 20, 30]),
    (range(50, 0, -20), [10, 30, 50]),
    (range(0, 10**15, 20), [0, 20, 40]),
    (slice(35, None), [40, 50]),
]
KEYS = ["attempt", "model", "step", "rank", "site", "signal", "t"]


def add_step(run, step, **where):
    for rank in (1, 0):
        grad = decaying(0.5, length=3, scale=step + rank + 1)
        signals = [Signal(site, name, grad) for site in SITES for name in SIGNALS]
        run.record(step, *signals, rank=rank, **where)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("run"), world_size=2) as run:
        for step in range(0, 60, 10):
            add_step(run, step)
            run.seal(step)
            run.new_file()
        add_step(run, 0, model="Critic")
        add_step(run, 0, attempt=1)
        run.drop(60, rank=1)
        run.event("sites", json.dumps({"model": "Critic"}))
        run.event("rank_lost", rank=1)
    return run.path


@pytest.fixture(scope="module")
def everything(path):
    return pd.read_parquet(path / "stats")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    site=st.none() | st.sampled_from(list(SITE_CHOICES)),
    signal=st.none() | st.sampled_from(list(SIGNAL_CHOICES)),
    steps=st.sampled_from([(None, None), *STEP_CHOICES]),
    rank=st.sampled_from([None, 0, 1]),
    model=st.sampled_from([None, "Net", "Critic"]),
    attempt=st.sampled_from([None, 0, 1]),
)
def test_filters_choose_the_rows_that_pandas_does(
    path, everything, site, signal, steps, rank, model, attempt
):
    expected = everything
    for column, values in {
        "site": SITE_CHOICES.get(site),
        "signal": SIGNAL_CHOICES.get(signal),
        "step": steps[1],
        "rank": None if rank is None else [rank],
        "model": model and [model],
        "attempt": None if attempt is None else [attempt],
    }.items():
        if values is not None:
            expected = expected[expected[column].isin(values)]
    found = open_run(path).stats(
        site=site, signal=signal, steps=steps[0], ranks=rank, model=model, attempt=attempt
    )
    pd.testing.assert_frame_equal(
        found.sort_values(KEYS, ignore_index=True),
        expected.sort_values(KEYS, ignore_index=True),
        check_dtype=False,  # pandas makes floats of an integer column only where it has a null
    )


@pytest.mark.parametrize("table", ["stats", "aggregate", "steps", "events"])
def test_arrow_gives_the_stored_table(path, table):
    stored = pq.read_table(path / table)
    found = getattr(open_run(path), table)(arrow=True)
    order = [(key, "ascending") for key in [*KEYS, "kind"] if key in stored.column_names]
    assert isinstance(found, pa.Table) and stored.num_rows
    assert found.sort_by(order).equals(stored.sort_by(order))


def test_rows_come_by_step_and_rank_with_sites_in_the_models_order(path):
    rows = open_run(path).stats(signal="h", steps=[10, 20])
    expected = [[step, rank, site] for step in (10, 20) for rank in (0, 1) for site in SITES]
    assert rows[rows.t == 0][["step", "rank", "site"]].to_numpy().tolist() == expected


def test_steps_and_events_take_filters(path):
    run = open_run(path)
    assert run.steps(steps=slice(50, None), ranks=1).status.tolist() == ["stored", "dropped"]
    assert run.events(model="Net").kind.tolist() == ["rank_lost"]
    assert run.events(ranks=0).kind.tolist() == ["sites"]


def test_other_steps_files_are_never_opened(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy")
    for file in (copy / "stats").iterdir():
        if 20 not in pq.read_table(file)["step"].to_pylist():
            file.write_bytes(b"ruined")
    assert len(open_run(copy).stats(steps=20)) == 2 * len(SITES) * len(SIGNALS) * 3
    with pytest.raises(ValueError, match=r"cannot read .*parquet.*sidecar verify"):
        open_run(copy).stats()


def test_other_steps_row_groups_are_never_read_and_damage_is_noticed(tmp_path):
    grad = np.random.default_rng(0).normal(size=(40_000, 1, 1))
    with Builder(tmp_path) as run:
        for step in range(3):
            run.record(step, Signal("rnn", "h", grad))
    file = max((tmp_path / "stats").iterdir())
    metadata = pq.read_metadata(file)
    column = metadata.row_group(0).column(metadata.schema.names.index("l2"))
    data = bytearray(file.read_bytes())
    data[column.data_page_offset + 1000] ^= 1
    file.write_bytes(data)
    np.testing.assert_allclose(open_run(tmp_path).stats(steps=2).l2, np.abs(grad).ravel())
    with pytest.raises(ValueError, match=file.name):
        open_run(tmp_path).stats(steps=0)


def test_a_live_then_crashed_run_shows_each_acknowledged_row_once(tmp_path):
    builder = Builder(tmp_path, world_size=2)
    add_step(builder, 0)
    builder.new_file()
    add_step(builder, 10)
    builder.flush()
    live = open_run(tmp_path)
    add_step(builder, 20)
    builder.new_file()
    add_step(builder, 30)
    builder.crash()
    crashed = open_run(tmp_path)

    rows = 2 * len(SITES) * len(SIGNALS) * 3
    assert (live.state, crashed.state) == ("live", "crashed")
    assert live.stats().step.value_counts().to_dict() == {0: rows, 10: rows}
    assert crashed.stats().step.value_counts().to_dict() == dict.fromkeys([0, 10, 20, 30], rows)
    assert crashed.aggregate("rnn.l0", "h", steps=30).ranks.tolist() == [2, 2, 2]
    assert crashed.diagnose().sites[0].step == 30
    assert "sidecar recover" in repr(crashed.diagnose())


def test_a_newer_format_is_refused_by_name(path, tmp_path):
    manifest = json.loads((path / "run.json").read_text()) | {"format_version": 7}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"format.* 7"):
        open_run(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"site": "rnn.l9"}, ValueError, r"no site 'rnn.l9'. It has rnn.l0, rnn.l0_reverse"),
        ({"site": ["rnn", "typo"]}, ValueError, "no site 'typo'"),
        ({"signal": "params"}, ValueError, "no signal 'params'. It has h, c, gate.f, reach.h"),
        ({"model": "net"}, ValueError, "no model 'net'. It has Net, Critic"),
        ({"attempt": 5}, ValueError, "no such attempt. It has 0, 1"),
        ({"steps": -1}, ValueError, "no step -1"),
        ({"steps": slice(None, -1)}, ValueError, "no step -1"),
        ({"steps": "10"}, TypeError, "an integer"),
        ({"ranks": 0.5}, TypeError, "an integer"),
        ({"site": 3}, TypeError, "a name"),
    ],
)
def test_a_wrong_filter_says_what_is_right(path, arguments, error, message):
    with pytest.raises(error, match=message):
        open_run(path).stats(**arguments)


def test_groups_of_signals_are_the_declared_ones():
    for name in ["h", "output.1", "input", "input.0", "gate.f", "param", "param.w", "reach.output"]:
        chosen = [group for group in GROUPS if Patterns("signal", (group,)).matches(group, name)]
        assert chosen == [group_of(name)]


def test_reading_never_imports_torch(path):
    code = (
        "import sys; from sidecar.readers import open_run; run = open_run(sys.argv[1]);"
        "run.stats(); run.diagnose(); run.plot(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"
