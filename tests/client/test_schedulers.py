"""Ranks that `mpirun` or `srun` started know who they are, and share one run."""

import json
import os
import shutil

import pytest

from sidecar.client import identity
from sidecar.store.snapshot import open_snapshot
from tests.client.rig import FAKE_RANK, SIDECAR, accounts, private_sidecars, read, wait_for

BATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_LOCALID": 0}
STEP = BATCH | {"SLURM_STEP_ID": 0, "SLURM_PROCID": 3, "SLURM_STEP_NUM_TASKS": 4}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 99}


@pytest.mark.parametrize(
    ("variables", "rank", "job"),
    [
        (BATCH, None, "7"),
        (BATCH | {"SLURM_STEP_ID": 4294967290}, None, "7"),  # the shell of salloc
        (STEP, (3, 4), "7"),
        (STEP | {"RANK": 9, "WORLD_SIZE": 32}, (9, 32), "7"),  # srun torchrun
        (STEP | OPEN_MPI, (1, 2), "7"),  # mpirun starts its helpers with srun
        (OPEN_MPI, (1, 2), "mpi-99"),
        ({"PMI_RANK": 2, "PMI_SIZE": 3, "PMI_KVSNAME": "kvs_1"}, (2, 3), "mpi-kvs_1"),
        (BATCH | {"PMI_RANK": 3, "PMI_SIZE": 3}, None, "7"),
        (BATCH | {"PMI_RANK": "", "PMI_SIZE": "many"}, None, "7"),
    ],
)
def test_rank_and_job_from_the_environment(monkeypatch, variables, rank, job):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(identity, "_starter_pid", os.getpid)
    assert (identity.rank_and_world_size(), identity.default_job()) == (rank, job)


def mpirun(rig, *words, around=()):
    """Two ranks on this host. Returns the status and all that was printed."""
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    local = ("--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo")
    process = rig.start(*around, "mpirun", *local, "--bind-to", "none", "-n", 2, *words)
    output = process.communicate(timeout=120)[0] + process.said
    wait_for(lambda: not private_sidecars(rig.run))
    return process.returncode, output


def assert_one_run_of_two_ranks(run, attempt=0):
    assert [accounts(run, rank, attempt) for rank in (0, 1)] == [([0, 1, 2], {})] * 2
    assert set(read(run, "steps")["world_size"].to_pylist()) == {2}
    assert open_snapshot(run).state == "finished"


def test_each_rank_of_mpirun_opens_the_same_folder(rig):
    words = (*FAKE_RANK, json.dumps({"out": str(rig.run)}), "steps 0 3", "close")
    status, output = mpirun(rig, *words)
    assert status == 0, output
    assert_one_run_of_two_ranks(rig.run)
    status, output = mpirun(rig, *words)
    assert status and "already holds a run" in output


@pytest.mark.parametrize("is_inside", [False, True])
def test_sidecar_run_around_mpirun_or_inside_it(rig, is_inside):
    launcher, rank = (*SIDECAR, "run", "--out", rig.run, "--"), (*FAKE_RANK, "{}", "steps 0 3")
    if is_inside:
        status, output = mpirun(rig, *launcher, *rank)
    else:
        status, output = mpirun(rig, *rank, around=launcher)
    assert status == 0 and "steps stored" in output, output
    assert_one_run_of_two_ranks(rig.run)
