"""A new table, fed by a new kind of block, needs only its two declarations."""

import contextlib
import math

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from sidecar.protocol.check import decode_record
from sidecar.protocol.notes import ProtocolError, SlotNote
from sidecar.protocol.record import LAYOUTS, Block, Layout
from sidecar.store import manifest, writer
from sidecar.store.entries import Item, Sealed
from sidecar.store.schemas import FORMAT_VERSION
from sidecar.store.snapshot import open_snapshot
from sidecar.store.tables import TABLES
from sidecar.store.tables.table import RANK_STEP, Table, to_table
from sidecar.store.verify import problems
from sidecar.store.writer import Writer
from sidecar.terms.errors import UsageError
from tests.client.fakes import gradients, make_record
from tests.client.rig import read
from tests.store.building import build_usual_run, stored

SCORE = Layout("score", ("value", "samples"))
SCHEMA = pa.schema({**RANK_STEP, "t": pa.int32(), "value": pa.float64(), "samples": pa.int64()})
SCORES = Table(
    name="scores",
    schema=SCHEMA,
    key=(*RANK_STEP, "t"),
    layout=SCORE,
    from_records=lambda columns: to_table(
        SCHEMA, {**columns.keys(columns.block), "t": columns.t, **columns.measures}
    ),
)


def declare(monkeypatch):
    monkeypatch.setitem(LAYOUTS, SCORE.kind, SCORE)
    monkeypatch.setitem(TABLES, SCORES.name, SCORES)
    for module in (manifest, writer):
        monkeypatch.setattr(module, "FORMAT_VERSION", FORMAT_VERSION + 1)


def received(record):
    slot = SlotNote("Net", record.step, record.time, record.update, 0, None, record.size, 1)
    return decode_record(slot, msgspec.msgpack.encode(record))


def scored(step):
    """The usual record, led by scores for the same site, signal and timesteps as its statistics."""
    record, payload = make_record(step, gradients(0, step), tensors=True)
    block = Block("rnn.l0", "h", 0, 3, 0, 3, len(payload), kind=SCORE.kind)
    payload += np.array([[step + 0.5, 2], [9, 0], [math.nan, 4]]).tobytes()
    return received(replace(record, size=len(payload), blocks=(block, *record.blocks))), payload


def test_an_older_run_gains_the_table_and_keeps_its_own_rows(tmp_path, monkeypatch):
    expected = build_usual_run(tmp_path / "expected", ranks=1, steps=4)
    run = build_usual_run(tmp_path / "run", ranks=1, steps=2)
    old_tables = [name for name in TABLES if name != "events"]
    declare(monkeypatch)
    assert read(run, "scores").num_rows == 0 and problems(open_snapshot(run)) == []

    with contextlib.closing(Writer(run)) as continued:
        assert pq.read_table(run / "scores").schema == SCHEMA
        continued.append([stored(0, 1, *scored(2))])
        continued.checkpoint()  # step 2 is carried over, as it still waits for its aggregate
        continued.append([stored(0, 1, *scored(3)), Item(Sealed(0, "Net", 3))])

    assert open_snapshot(run).manifest["format_version"] == FORMAT_VERSION + 1
    assert read(run, "scores").select(["step", "t", "value", "samples"]).to_pydict() == {
        "step": [2, 2, 3, 3],
        "t": [0, 2, 0, 2],
        "value": [2.5, None, 3.5, None],
        "samples": [2, 4, 2, 4],
    }
    assert [name for name in old_tables if read(run, name) != read(expected, name)] == []
    assert problems(open_snapshot(run)) == []


def test_verify_checks_the_new_tables_key(tmp_path, monkeypatch):
    declare(monkeypatch)
    with contextlib.closing(Writer(tmp_path)) as run:
        run.append([stored(0, 1, *scored(0))] * 2)
    assert any(
        line.startswith("scores holds the same") for line in problems(open_snapshot(tmp_path))
    )


def test_a_users_folder_with_the_tables_name_is_left_alone(tmp_path, monkeypatch):
    run = build_usual_run(tmp_path, ranks=1, steps=1)
    (run / "scores").mkdir()
    (run / "scores/mine.csv").touch()
    declare(monkeypatch)
    with pytest.raises(UsageError, match="scores is in the way"):
        Writer(run)
    assert open_snapshot(run).manifest["format_version"] == FORMAT_VERSION
    assert problems(open_snapshot(run)) == []


def test_a_block_is_checked_by_its_own_layout(monkeypatch):
    declare(monkeypatch)
    record, _ = scored(0)
    block, statistics = record.blocks[:2]
    for wrong, complaint in [
        (replace(block, rows=4), "outside its payload"),
        (replace(block, values=statistics.values), "only a block of statistics"),
    ]:
        with pytest.raises(ProtocolError, match=complaint):
            received(replace(record, blocks=(wrong,)))
