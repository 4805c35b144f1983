"""`Run.follow` gives every row once, wherever the row is when it looks."""

import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from sidecar.readers._data import following
from sidecar.terms.errors import UsageError
from tests.client.rig import private_sidecars, wait_for
from tests.readers.synthetic import Builder, Signal, decaying

TABLES = ("stats", "aggregate", "steps", "metrics", "incidents", "health", "events")
SIGNAL = Signal("rnn", "h", decaying(0.9, length=3))


def rows(table):
    """In an order of their own, and comparable though they hold NaN."""
    return sorted(map(repr, table.to_pylist()))


def assert_each_row_came_once(batches, path):
    whole = open_run(path)
    for name in TABLES:
        followed = pa.concat_tables(getattr(batch, name)(arrow=True) for batch in batches)
        assert rows(followed) == rows(getattr(whole, name)(arrow=True)), name


def follow_while(path, writing, monkeypatch, **options):
    """Follows a run. Each of the reader's rests lets `writing` go on to its next yield."""
    next(writing)
    clock = type("Time", (), {"monotonic": following.time.monotonic})
    clock.sleep = lambda seconds: next(writing, None)
    monkeypatch.setattr(following, "time", clock)
    return list(open_run(path).follow(**options))


def eventful_writing(path, choices):
    """Two ranks, with files and restarts at any point, even between the ranks of one step."""
    builder = Builder(path, world_size=2)
    yield
    for step in range(8):
        for rank in (0, 1):
            builder.record(step, SIGNAL, rank=rank)
            builder.metrics(step, float("nan") if step == 3 else 1.0, rank=rank)
            builder.clock -= 1  # so that two events are the same in every column
            builder.event("late", rank=None)
            builder.items.append(builder.items[-1])
            if rank:
                builder.seal(step)
            choices.choice([builder.flush, builder.flush, builder.new_file])()
            if choices.random() < 0.2:
                builder.crash()
                yield
                builder = Builder(path, world_size=2)
            if choices.random() < 0.6:
                yield
    with builder:
        builder.drop(8, count=3)


@pytest.mark.parametrize("seed", range(3))
def test_each_row_comes_once_through_files_and_restarts(tmp_path, monkeypatch, seed):
    batches = follow_while(tmp_path, eventful_writing(tmp_path, random.Random(seed)), monkeypatch)
    assert len(batches) > 5 and batches[-1].run.state == "finished"
    assert_each_row_came_once(batches, tmp_path)
    assert set(open_run(tmp_path).aggregate()["ranks"]) == {2}


def test_a_run_whose_sidecar_stays_dead_ends_with_the_ranks_that_came(tmp_path, monkeypatch):
    def writing():
        builder = Builder(tmp_path, world_size=2)
        builder.record(0, SIGNAL)
        builder.flush()
        yield
        builder.crash()

    first, last = follow_while(tmp_path, writing(), monkeypatch, patience=0.05)
    assert (len(first.stats()), len(first.aggregate())) == (3, 0)
    assert (len(last.stats()), list(last.aggregate()["ranks"])) == (0, [1, 1, 1])
    assert last.run.state == "crashed"


def test_a_finished_run_is_one_batch_that_takes_filters(tmp_path):
    with Builder(tmp_path) as builder:
        builder.record(0, SIGNAL)
    (batch,) = open_run(tmp_path).follow()
    assert len(batch.stats("rnn", "h")) == 3
    assert batch.stats("a site that may come later").empty
    assert batch.run.diagnose().steps == 1


def test_a_run_that_is_replaced_is_not_taken_for_the_same(tmp_path, monkeypatch):
    def writing():
        Builder(tmp_path / "a").crash()
        yield
        shutil.rmtree(tmp_path / "a")
        Builder(tmp_path / "a").crash()

    with pytest.raises(UsageError, match="replaced by another run"):
        follow_while(tmp_path / "a", writing(), monkeypatch)


@pytest.mark.parametrize("option", [{"interval": 0}, {"patience": -1}])
def test_a_wrong_wait_is_refused_at_once(tmp_path, option):
    Builder(tmp_path).crash()
    with pytest.raises(UsageError, match=next(iter(option))):
        open_run(tmp_path).follow(**option)


def test_a_real_training_is_followed_through_the_death_of_its_sidecar(tmp_path):
    model, out, batches = nn.GRU(2, 4), tmp_path / "run", []

    def collect():
        for batch in open_run(out).follow(interval=0.05, patience=120):
            batches.append(batch)

    def train(steps):
        for _ in range(steps):
            model(torch.randn(5, 4, 2))[0].square().mean().backward()

    with ThreadPoolExecutor() as pool:
        with watch(model, out=out, every=2, on_full="block"):
            collected = pool.submit(collect)
            train(12)
            wait_for(lambda: any(len(batch.stats()) for batch in batches))
            (pid,) = private_sidecars(out)
            os.kill(pid, signal.SIGKILL)
            train(12)
        collected.result()
    assert "sidecar_restarted" in set(open_run(out).events()["kind"])
    assert sorted(step for batch in batches for step in batch.metrics()["step"]) == [*range(24)]
    assert_each_row_came_once(batches, out)
