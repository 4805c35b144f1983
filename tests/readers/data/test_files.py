"""What a diagnosis reads: no row group twice, however many models or refreshes there are."""

import pyarrow.parquet as pq
import pytest

from sidecar.readers import open_run
from sidecar.readers._data import files, source
from tests.readers.synthetic import Builder, Signal, decaying


@pytest.fixture
def reads(monkeypatch):
    """The size of each row group that is read."""
    found, read = [], pq.ParquetFile.read_row_group

    def counted(file, *arguments, **options):
        rows = read(file, *arguments, **options)
        found.append(rows.num_rows)
        return rows

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counted)
    return found


def add_file(run, steps, models=("Net",), length=60):
    for step in steps:
        for model in models:
            run.metrics(step, 1.0, model=model)
            run.record(step, Signal("rnn", "h", decaying(0.9, length)), model=model)
    run.new_file()


@pytest.mark.parametrize("small_table", [0, 10**6])
def test_a_refresh_reads_only_the_new_files(tmp_path, reads, monkeypatch, small_table):
    monkeypatch.setattr(source, "_SMALL_TABLE", small_table)
    with Builder(tmp_path) as builder:
        for first in range(0, 150, 50):
            add_file(builder, range(first, first + 50))
        run = open_run(tmp_path)
        run.diagnose()
        add_file(builder, range(150, 157))
        reads.clear()
        refreshed = run._later().diagnose()
        old = [rows for rows in reads if rows not in (0, 7, 7 * 60)]
        assert len(old) <= 1  # the row group whose last step is no longer among those fitted
        assert reads and refreshed == open_run(tmp_path).diagnose()


@pytest.mark.parametrize("small_table", [0, 10**6])
def test_many_models_take_no_more_reads_than_two(tmp_path, reads, monkeypatch, small_table):
    monkeypatch.setattr(source, "_SMALL_TABLE", small_table)
    counts = []
    for number in (2, 30):
        with Builder(tmp_path / str(number)) as builder:
            add_file(builder, range(3), [f"Net{k}" for k in range(number)])
        reads.clear()
        assert [site.horizon for site in open_run(builder.path).diagnose().sites] == [44] * number
        counts.append(len(reads))
    assert counts[0] == counts[1]


def test_a_full_cache_changes_no_result(tmp_path, monkeypatch):
    with Builder(tmp_path) as builder:
        add_file(builder, range(20), ["A", "B"])
    expected = open_run(tmp_path).diagnose()
    monkeypatch.setattr(files, "_CACHE_BYTES", 5000)
    monkeypatch.setattr(source, "_SMALL_TABLE", 0)
    assert open_run(tmp_path).diagnose() == expected
