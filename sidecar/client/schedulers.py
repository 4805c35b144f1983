"""The rank that `mpirun` or `srun` gave this process, read from its environment."""

import os
from typing import NamedTuple

_MPI = (  # the variables for the rank, the world size, and the number of ranks on this host
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI, and `srun --mpi=pmi2`
)
_MPI_JOBS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PMI_KVSNAME")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on: a batch script, or the shell of `salloc`


class Task(NamedTuple):
    """One of several processes that `mpirun` or `srun` started together."""

    rank: int
    world_size: int
    launch: str
    """The id that all of the processes share. It is empty if `mpirun` gives none."""
    variable: str
    """The environment variable that holds the rank."""
    shares_host: bool


def task() -> Task | None:
    """This process's place among those started with it. None if it was started alone."""
    # MPI first: in a Slurm job, `mpirun` starts its own helpers with `srun`, one for each host.
    return _mpi_task() or _slurm_task()


def _mpi_task() -> Task | None:
    for variable, size, local_size in _MPI:
        rank, world_size = _number(variable), _number(size)
        if rank is not None and world_size is not None and rank < world_size and world_size > 1:
            launch = next(filter(None, map(os.environ.get, _MPI_JOBS)), "")
            return Task(rank, world_size, launch, variable, _number(local_size) != 1)
    return None


def _slurm_task() -> Task | None:
    """The task that `srun` started. A batch script has SLURM_PROCID too, but runs in no step."""
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    rank, world_size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if step is None or step >= _FIRST_SPECIAL_STEP or rank is None or world_size is None:
        return None
    if rank >= world_size or world_size <= 1:
        return None
    launch = f"{os.environ.get('SLURM_JOB_ID')}.{step}.{_number('SLURM_RESTART_COUNT') or 0}"
    hosts = _number("SLURM_STEP_NUM_NODES") or 1
    return Task(rank, world_size, launch, "SLURM_PROCID", shares_host=world_size > hosts)


def _number(*names: str) -> int | None:
    """The value of the first of these variables that is a whole number."""
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 20), None)
