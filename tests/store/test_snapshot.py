import contextlib
import errno
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from sidecar.cli.main import main
from sidecar.readers import open_run
from sidecar.store.entries import Event, Item, Sealed
from sidecar.store.snapshot import open_snapshot
from sidecar.store.writer import Writer
from tests.client.fakes import measure
from tests.client.rig import accounts, read
from tests.store.building import build_usual_run, usual

FIXTURES = Path(__file__).parents[1] / "fixtures"


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def run(tmp_path):
    return build_usual_run(tmp_path / "run", 2, 6, per_file=2)


def test_a_snapshot_stays_as_it_was_while_the_run_goes_on(tmp_path):
    with contextlib.closing(Writer(tmp_path)) as writer:
        writer.append([usual(0, 1, 0)])
        writer.checkpoint()
        writer.append([usual(0, 1, 1)])
        snapshot = open_snapshot(tmp_path)
        writer.append([usual(0, 1, 2)])
        writer.checkpoint(finished=True)
    assert snapshot.state == "live"
    assert pq.read_table(snapshot.files["steps"])["step"].to_pylist() == [0]
    assert snapshot.tail["steps"]["step"].to_pylist() == [1]


def test_files_for_picks_by_step(run):
    def numbers(*steps):
        return [int(path.stem[-1]) for path in open_snapshot(run).files_for("stats", *steps)]

    assert (numbers(3, 3), numbers(1, 2), numbers(4, None), numbers(6, 9)) == ([2], [1, 2], [3], [])


def test_folders_that_cannot_be_read(run):
    for path, message in [
        (run / "nothing", "does not exist"),
        (run.parent, "is not a run.*Did you mean"),
        (run / "stats", "is not a run.*Did you mean"),
        (run / "run.json", "is not a run"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_snapshot(path)
    (run / "run.json").write_text(json.dumps({"format_version": 4}))
    for opener in (open_snapshot, open_run, Writer):
        with pytest.raises(ValueError, match="format version 4"):
            opener(run)
    for name in ("verify", "recover"):
        status, output = command(name, run)
        assert status == 1 and "format version 4" in output


def test_a_new_run_does_not_move_in_with_other_files_of_its_names(tmp_path):
    (tmp_path / "stats").mkdir()
    (tmp_path / "stats/mine.csv").write_text("1")
    with pytest.raises(ValueError, match="in the way"):
        Writer(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["stats", "mine.csv"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("stats/part-000002.parquet", flip),
        ("tensors/part-000001.parquet", Path.unlink),
        ("steps/part-000003.parquet", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("aggregate/copy.parquet", Path.touch),
        ("journal/log", flip),
        ("journal/log", Path.unlink),
        ("run.json", lambda path: path.write_text("{")),
    ],
)
def test_verify_names_a_damaged_file(run, name, harm):
    (run / "report.html").touch()
    assert command("verify", run)[0] == 0
    harm(run / name)
    status, output = command("verify", run)
    assert status == 1 and str(run / name) in output


@pytest.mark.parametrize(
    ("items", "complaint"),
    [
        ([usual(0, 2, 5)], "steps holds the same"),
        ([Item(Event(1.0, 0, 1, None, "rank_closed", '{"chosen": 7}'))], "chose 7 steps, but 6"),
        ([Item(replace(usual(0, 2, 9).entry, late=True), usual(0, 2, 9).payload)], "not in agg"),
    ],
)
def test_verify_checks_the_accounts(run, items, complaint):
    with contextlib.closing(Writer(run)) as writer:
        writer.append(items)
        writer.checkpoint(finished=True)
    status, output = command("verify", run)
    assert status == 1 and complaint in output


def test_recovery_salvages_what_lies_beyond_damage_and_keeps_the_original(tmp_path):
    with contextlib.closing(Writer(tmp_path)) as writer:
        for step in range(3):
            writer.append([usual(0, 1, step), Item(Sealed(0, "Net", step))])
    flip(tmp_path / "journal/log")
    original = (tmp_path / "journal/log").read_bytes()
    assert "journal/log is damaged" in command("verify", tmp_path)[1]
    assert "damaged bytes" in command("recover", tmp_path)[1]
    assert read(tmp_path, "steps")["step"].to_pylist() == [0, 2]
    assert (tmp_path / "journal/damaged-000000").read_bytes() == original
    assert command("verify", tmp_path)[0] == 1


@pytest.mark.parametrize("recover", [False, True])
def test_the_committed_run_of_format_1_still_opens(tmp_path, recover):
    """Never write this fixture again: it stands for the runs that users keep."""
    run = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    if recover:
        assert command("recover", run)[0] == 0
    assert open_snapshot(run).state == ("finished" if recover else "crashed")
    assert accounts(run, 0) == ([0, 1, 2, 3], {})
    assert accounts(run, 1) == ([0, 1, 2], {3: "rank_lost"})
    rows = open_run(run).aggregate(signal="h")
    assert list(rows[rows.t == 0].ranks) == [2, 2, 2, 1]
    for step in (0, 2):  # one is in a file, and one in the journal
        both = [open_run(run).tensor("rnn.l0", "h", step=step, rank=rank)[0] for rank in (0, 1)]
        [l2] = rows[(rows.step == step) & (rows.t == 0)].l2
        assert l2 == pytest.approx(measure(both)["l2"] / 2, 1e-12) and l2 > 1


def test_a_file_that_nfs_calls_stale_is_opened_again(tmp_path, monkeypatch):
    build_usual_run(tmp_path, ranks=1, steps=2)
    read_bytes, failed = Path.read_bytes, set()

    def stale_once(path):
        if path.name not in failed:
            failed.add(path.name)
            raise OSError(errno.ESTALE, "Stale file handle")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", stale_once)
    assert open_snapshot(tmp_path).state == "finished" and failed == {"log", "run.json"}


def test_on_macos_files_are_flushed_from_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, order: calls.append(order))
    with contextlib.closing(Writer(tmp_path)) as writer:
        calls.clear()
        writer.append([usual(0, 1, 0)])
    assert calls == [51]
