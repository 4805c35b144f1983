"""The journal's reader gives whole batches as they were written, or nothing of them."""

import contextlib
import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.store import journal
from sidecar.store.entries import Item, Sealed, State
from sidecar.store.snapshot import open_snapshot
from sidecar.store.verify import problems
from sidecar.store.writer import Writer
from tests.client.rig import read
from tests.store.building import build_usual_run, usual

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
BATCHES = [[usual(0, 1, step), Item(State("key", b"GSJ1" * step))] for step in range(4)]


def encode():
    data, spans = b"", []
    for batch in BATCHES:
        start = len(data)
        data += b"".join(journal.encode_batch(batch, start))
        spans.append(slice(start, len(data)))
    return data, spans


DATA, SPANS = encode()
places = st.integers(0, len(DATA)) | st.sampled_from(
    [s.start + n for s in SPANS for n in range(24)]
)


@quick
@given(
    places, st.lists(st.tuples(places, st.binary(min_size=1, max_size=9)), max_size=2), st.data()
)
def test_fuzzed_journals(end, blots, data):
    mangled = bytearray(DATA)
    for at, blot in blots:
        mangled[at : at + len(blot)] = blot
    tail = data.draw(st.sampled_from([b"", bytes(len(DATA)), DATA]) | st.binary())
    mangled = bytes(mangled[: data.draw(st.sampled_from([end, len(DATA)]))] + tail)
    whole = [n for n, span in enumerate(SPANS) if mangled[span] == DATA[span]]
    found = journal.decode(mangled)
    assert found.items == [item for n in whole for item in BATCHES[n]]
    good_end = SPANS[whole[-1]].stop if whole else 0
    assert found.torn == len(mangled) - good_end
    assert found.damaged == good_end - sum(len(DATA[SPANS[n]]) for n in whole)


class Crash(BaseException):
    pass


@pytest.mark.parametrize("error", [Crash(), OSError(28, "No space left on device")])
def test_a_checkpoint_may_be_cut_short_at_every_sync(tmp_path, monkeypatch, error):
    """After a crash a new writer goes on; after a failure the same one does."""
    calm = build_usual_run(tmp_path / "calm", 2, 2)
    for fatal in itertools.count():
        path, calls = tmp_path / str(fatal), itertools.count()
        monkeypatch.setattr(os, "fsync", lambda _: None)
        writer = Writer(path)
        writer.append([usual(0, 2, 0), usual(1, 2, 0), Item(Sealed(0, "Net", 0)), usual(0, 2, 1)])

        def sync(_, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise error

        monkeypatch.setattr(os, "fsync", sync)
        with contextlib.suppress(type(error)):
            writer.checkpoint()
        if next(calls) <= fatal:
            writer.close()
            break
        assert read(path, "stats").num_rows == 18
        if isinstance(error, Crash):
            writer.close()
            writer = Writer(path)
        writer.append([usual(1, 2, 1)])
        writer.checkpoint(finished=True)
        writer.close()
        assert problems(open_snapshot(path)) == []
        for table in ("stats", "tensors", "aggregate", "steps"):
            assert read(path, table).equals(read(calm, table))
    assert fatal >= 10
