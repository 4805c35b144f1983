"""What the rows hold, and that other people's readers agree."""

import contextlib
import math

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from sidecar.store.entries import Dropped, Event, Item, Sealed
from sidecar.store.replay import Replay
from sidecar.store.schemas import SCHEMAS
from sidecar.store.writer import Writer
from tests.client.fakes import gradients, make_record
from tests.client.rig import read
from tests.store.building import stored, usual


def test_tensors_hold_the_samples_that_are_present():
    grads = np.arange(18, dtype=np.float64).reshape(3, 3, 2)
    mask = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 1]], bool)
    signals = {"h": grads, "param.w": grads[:1].astype(np.float32)}
    record = make_record(0, signals, tensors=True, masks={"h": mask}, first=5)
    tables = Replay([stored(0, 1, *record)]).tables()
    names = ["t", "batch", "shape", "sample_index", "values", "values64"]
    assert [list(row.values()) for row in tables["tensors"].select(names).to_pylist()] == [
        [5, 3, [3, 2], [0, 1, 2], None, [0, 1, 2, 3, 4, 5]],
        [7, 3, [2, 2], [0, 2], None, [12, 13, 16, 17]],
        [5, None, [3, 2], None, [0, 1, 2, 3, 4, 5], None],
    ]
    assert tables["stats"]["t"].to_pylist() == [5, 7, 5]
    assert tables["stats"]["worst_sample"].to_pylist() == [0, 0, None]


def test_steps_mark_an_overflow_only_under_a_scaler_and_spell_out_ranges():
    fine, bad = ({"h": np.full((1, 1, 1), value)} for value in (1.0, math.inf))
    records = [make_record(0, bad, scale=8.0), make_record(1, fine, scale=4.0), make_record(2, bad)]
    drops = Dropped(0, 0, 1, "Net", 10, 10, 2, None, None, None, "ring_full")
    steps = Replay([*(stored(0, 1, *each) for each in records), Item(drops)]).tables()["steps"]
    assert steps.select(["step", "loss_scale", "overflow", "status"]).to_pydict() == {
        "step": [0, 1, 2, 10, 20],
        "loss_scale": [8, 4, None, None, None],
        "overflow": [True, False, False, None, None],
        "status": ["stored"] * 3 + ["dropped"] * 2,
    }


@pytest.mark.parametrize("steps", [0, 3])
def test_every_table_opens_in_pandas_polars_and_duckdb(tmp_path, steps):
    with contextlib.closing(Writer(tmp_path)) as writer:
        for step in range(steps):
            odd = make_record(step, {"h": np.array([[[math.nan, 1e-30]]], "f")}, tensors=True)
            event = Event(1.7e9, None, None, None, "late", "{}")
            writer.append([usual(0, 2, step), stored(1, 2, *odd), Item(Sealed(0, "Net", step))])
            writer.append([Item(event)])
            writer.checkpoint()
    for name, each in {"stats": 7, "tensors": 7, "aggregate": 6, "steps": 2, "events": 1}.items():
        folder, shape = tmp_path / name, (each * steps, len(SCHEMAS[name]))
        assert pq.read_table(folder, page_checksum_verification=True).schema == SCHEMAS[name]
        assert pd.read_parquet(folder).shape == shape
        assert pl.read_parquet(folder).shape == shape
        found = duckdb.sql(f"select * from read_parquet('{folder}/*.parquet')")
        assert found.shape == shape and found.columns == SCHEMAS[name].names
    query = f'select "values"[2] from \'{tmp_path}/tensors/*.parquet\' where isnan("values"[1])'
    assert duckdb.sql(query).fetchall() == [(np.float32(1e-30).item(),)] * steps
    norms = pd.read_parquet(tmp_path / "stats").l2.tolist()
    assert pl.read_parquet(tmp_path / "stats")["l2"].to_list() == norms
    assert duckdb.sql(f"select l2 from '{tmp_path}/stats/*.parquet'").df().l2.tolist() == norms


def test_an_approximate_record_is_marked(tmp_path):
    items = []
    for step in range(2):
        record, payload = make_record(step, gradients(0, step))
        items.append(stored(0, 1, replace(record, approximate=step == 1), payload))
    with contextlib.closing(Writer(tmp_path)) as writer:
        writer.append(items)
    assert read(tmp_path, "steps")["approximate"].to_pylist() == [False, True]


@pytest.mark.parametrize("is_single", [False, True])
def test_statistics_of_float32_keep_24_bits_and_float64s_range(is_single):
    grads = np.random.default_rng(0).standard_normal((4, 2, 5))
    grads *= np.array([1, 1e-60, 1e60, 0])[:, None, None]
    record, payload = make_record(0, {"h": grads})
    single = replace(record, blocks=(replace(record.blocks[0], is_single=is_single),))
    exact, kept = (
        Replay(
            [*(stored(n, 3, each, payload) for n in range(3)), Item(Sealed(0, "Net", 0))]
        ).tables()
        for each in (record, single)
    )
    for table in ("stats", "aggregate"):
        for name in [field.name for field in SCHEMAS[table] if field.type == "double"]:
            found, expected = kept[table][name].to_numpy(), exact[table][name].to_numpy()
            np.testing.assert_allclose(found, expected, rtol=2**-24 if is_single else 0)
            assert (found.view(np.uint64) % 2**29).any() != is_single
