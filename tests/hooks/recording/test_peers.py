"""The aggregate joins the ranks and steps that DDP averages, or says that it cannot."""

import json

import numpy as np
import pytest

from sidecar.readers import open_run
from tests.client.rig import accounts, events
from tests.hooks.processes import SCRIPTS, launched


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    run = folder / "run"
    done = launched(run, "--every 1 --tensors", SCRIPTS / "peers.py", folder, ranks=3)
    norms = {}
    for rank in range(3):
        for model, step, by_timestep in json.loads((folder / f"{rank}.json").read_text()):
            norms.setdefault((model, step), {})[rank] = by_timestep
    return run, norms, done.stderr


def assert_joins(run, model, step, norms, world_size):
    rows = open_run(run).aggregate(model=model, steps=step, signal="h").sort_values("t")
    assert set(rows.ranks) == {len(norms)} and set(rows.world_size) == {world_size}
    np.testing.assert_allclose(rows.l2, np.linalg.norm(norms, axis=0) / world_size, rtol=1e-5)


def test_a_rank_that_ran_out_of_inputs_skips_the_steps_that_it_missed(job):
    run, norms, _ = job
    for step in range(8):
        assert_joins(run, "Uneven", step, list(norms["Uneven", step].values()), 3)
    found = sorted(
        (each["rank"], each["step"], each["steps"]) for each in events(run, "joined_early")
    )
    assert found == [(0, 2, 2), (1, 5, 3), (2, 3, 1), (2, 7, 1)]
    assert accounts(run)[1] == {} and not events(run, "late")


def test_each_subgroup_is_a_model_of_its_own(job):
    run, norms, said = job
    for step in range(2):
        of_rank = norms["Split", step]
        assert_joins(run, "Split@group0", step, [of_rank[0]], 1)
        assert_joins(run, "Split@group1", step, [of_rank[1], of_rank[2]], 2)
    assert said.count("Split of ranks 1, 2 is recorded apart, as Split@group1") == 1
    whole = open_run(run).tensor("cell", "h", step=1, model="Split@group1")
    expected = np.hypot(of_rank[1], of_rank[2]) / 2
    np.testing.assert_allclose(np.linalg.norm(whole, axis=(1, 2)), expected, rtol=1e-5)


def test_what_cannot_be_paired_is_marked_and_said(job):
    run, _, said = job
    marked = sorted((each["model"], each["rank"]) for each in events(run, "ranks_unpaired"))
    assert marked == [("Bare", 0), ("Bare", 1), ("Bare", 2), ("Twice", 0), ("Twice", 2)]
    assert said.count("cannot tell by how many steps") == 2
    assert said.count("the job has process subgroups") == 1
    assert "ranks_unpaired" in {finding.code for finding in open_run(run).diagnose().findings}
