"""`sidecar run` and `watch` under the real ways of starting ranks."""

import sys
from pathlib import Path

import pandas as pd
import pytest

from sidecar.hooks import watch
from sidecar.protocol import descriptors
from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, events, free_port, private_sidecars, read, wait_for
from tests.hooks.processes import forked_python
from tests.launch.train import Net, train

TRAIN = Path(__file__).with_name("train.py")
SIGNALS = "state,gates,params"
EVERYTHING = ("--every", "1", "--signals", SIGNALS, "--tensors")


def torchrun(*options):
    """On loopback alone."""
    local = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port")
    return "torchrun", "--nproc-per-node", "2", *local, free_port(), *options


def launch(rig, *words, options=("--every", "1"), out="run"):
    status, output = rig.sidecar("run", "--out", out, *options, "--", *words)
    assert status == 0, output
    return output


def assert_two_whole_ranks(run):
    assert [accounts(run, rank) for rank in (0, 1)] == [([0, 1, 2], {})] * 2
    assert set(read(run, "aggregate")["ranks"].to_pylist()) == {2}
    assert sorted(event["rank"] for event in events(run, "rank_closed")) == [0, 1]


def test_two_ranks_of_16_give_the_aggregate_of_one_process_with_32(rig):
    with watch(model := Net(), out=rig.folder / "one", every=1, signals=SIGNALS, tensors=True):
        train(model)
    output = launch(rig, *torchrun("-m"), "tests.launch.train", "ddp", options=EVERYTHING)
    assert "3 steps stored from 2 ranks in run, 0 dropped" in output
    assert "sites of Net: rnn.l0, rnn.l1" in output
    assert_two_whole_ranks(rig.run)

    keys = ["step", "site", "signal", "t"]
    one, two = (
        pd.read_parquet(rig.folder / name / "aggregate").set_index(keys).sort_index()
        for name in ("one", "run")
    )
    assert len(one) == 3 * 2 * 10 * 5 and (one.samples == 32).all() and one.l2.max() > 1e-3
    same = list(one.loc[:, "length":"entering"])
    pd.testing.assert_frame_equal(two[same], one[same], rtol=1e-9, atol=1e-17)


@pytest.mark.parametrize("how", ["spawn", "lightning"])
def test_ranks_that_the_script_starts_itself(rig, how):
    launch(rig, sys.executable, TRAIN, how)
    assert_two_whole_ranks(rig.run)


def test_data_loader_workers_are_left_alone_and_an_unknown_site_is_an_error(rig):
    options = "--out", "run", "--every", "1", "--sites", "rnn,lstm"
    status, output = rig.sidecar("run", *options, "--", sys.executable, TRAIN, "loaders")
    assert status == 1 and "--sites 'lstm' matched nothing" in output and "rnn.l1" in output
    assert accounts(rig.run) == (list(range(6)), {})
    assert len(events(rig.run, "rank_joined")) == 1 and output.count("grad-sidecar:") == 1


def test_a_script_that_watches_by_itself_is_recorded_once(rig):
    launch(rig, *forked_python(), TRAIN, "watched", "run")
    assert read(rig.run, "steps")["step"].to_pylist() == [0, 2]


def test_watch_under_plain_torchrun_through_an_elastic_restart(rig):
    agent = rig.start(*torchrun("--max-restarts", "1"), TRAIN, "restart", "run")
    assert agent.wait(280) == 0, agent.said
    assert "signal SIGTERM" in agent.said
    assert open_snapshot(rig.run).state == "finished"
    for rank in (0, 1):
        assert accounts(rig.run, rank, attempt=0) == ([0, 1], {})
        assert accounts(rig.run, rank, attempt=1) == ([0, 1, 2], {})
    lost = sorted((event["attempt"], event["rank"]) for event in events(rig.run, "rank_lost"))
    assert lost == [(0, 0), (0, 1)]
    assert set(read(rig.run, "aggregate")["ranks"].to_pylist()) == {2}
    wait_for(lambda: not private_sidecars(rig.run))


def test_with_too_few_files_training_goes_on_unrecorded(tmp_path, monkeypatch, capsys):
    def refuse(count):
        raise descriptors.TooManyOpenFiles("Raise it with `ulimit -n`")

    monkeypatch.setattr(descriptors, "check_free", refuse)
    with watch(model := Net(), out=tmp_path):
        train(model)
    assert "`ulimit -n`. Training goes on, unrecorded" in capsys.readouterr().err
