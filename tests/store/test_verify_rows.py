"""`verify` on metrics, incidents and saved files."""

import contextlib
import json

import pytest

from sidecar.store import saved
from sidecar.store.entries import Event, IncidentRow, Item, MetricsRow
from sidecar.store.snapshot import open_snapshot
from sidecar.store.verify import missing_files, problems
from sidecar.store.writer import Writer

FILE = "saved/a.safetensors"


def build(path, steps=((0, 1, 2), (4, 3)), counts=(5, 1), listed=True):
    """A run with one file of metrics for each item of `steps`."""
    with contextlib.closing(Writer(path)) as writer:
        writer.append([Item(Event(1.0, 0, 0, None, "rank_joined", "{}"))])
        for some in steps:
            rows = [Item(MetricsRow(0, 0, "Net", step, 1.0, 0, 0, 1.0, 1.0)) for step in some]
            writer.checkpoint(more=rows)
        writer.save(FILE, b"weights")
        row = IncidentRow(0, 0, "Net", 1, 1.0, 0, 0, "spike", 11.0, "full", None, "{}", FILE)
        detail = json.dumps({"chosen": 0, "metrics": counts[0], "incidents": counts[1]})
        writer.append([Item(row), Item(Event(1.0, 0, 0, None, "rank_closed", detail))])
        if listed:
            writer.append([Item(saved.listing(FILE, b"weights"))])
        writer.checkpoint(finished=True)
    return open_snapshot(path)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"steps": [(0, 1, 2), (1, 3)]}, "step 1, rank 0 more than once"),
        ({"steps": [(0, 1, 2, 2, 3)]}, "step 2, rank 0 more than once"),
        ({"counts": (6, 1)}, "had 6 rows of metrics, but 5 are stored or omitted"),
        ({"counts": (5, 0)}, "had 0 rows of incidents, but 1 are"),
        ({"listed": False}, f"names the file {FILE}"),
    ],
)
def test_wrong_rows_are_found(tmp_path, fault, problem):
    [found] = problems(build(tmp_path, **fault))
    assert problem in found


def test_a_saved_file_is_checked_like_a_table(tmp_path):
    snapshot = build(tmp_path)
    assert problems(snapshot) == []
    (tmp_path / FILE).write_bytes(b"Weights")
    assert problems(snapshot) == [f"{tmp_path / FILE} is damaged: its checksum is wrong"]
    (tmp_path / FILE).unlink()
    assert problems(snapshot) == missing_files(snapshot) == [f"{tmp_path / FILE} is missing"]
