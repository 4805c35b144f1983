"""Who this process is: its rank, its job, and the processes that started it."""

import contextlib
import multiprocessing
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

_SCHEDULER_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_CHILD_COMMANDS = ("from multiprocessing.spawn ", "from multiprocessing.forkserver ")
_MPI = (  # the variables for the rank, the world size, and the number of ranks on this host
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI, and `srun --mpi=pmi2`
)
_MPI_JOBS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PMI_KVSNAME")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on: a batch script, or the shell of `salloc`


def rank_and_world_size() -> tuple[int, int] | None:
    """Rank and world size, if anything says what they are yet."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    with contextlib.suppress(KeyError, ValueError):
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if 0 <= rank < world_size:
            return rank, world_size
    task = scheduler_task()
    # A task's own workers inherit its variables, but will get their ranks from a process group.
    if task is not None and _starter_pid() == os.getpid():
        return task.rank, task.world_size
    return None


def default_job() -> str:
    """The job's name if the user gave none, which all its ranks derive alike."""
    for name in _SCHEDULER_IDS:
        if os.environ.get(name):
            return os.environ[name]
    # A rendezvous keeps its id over elastic restarts, which may move the master.
    if os.environ.get("TORCHELASTIC_RUN_ID", "none") not in ("", "none"):
        return os.environ["TORCHELASTIC_RUN_ID"]
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    if (task := scheduler_task()) is not None:
        return f"mpi-{task.launch or task.world_size}"
    return f"{platform.node()}-{_starter_pid()}"


def launch() -> str | None:
    """What this host's ranks of one `mpirun` or `srun` have in common, and no later ones will."""
    task = scheduler_task()
    if task is None:
        return None
    if task.variable == "SLURM_PROCID":
        return task.launch
    # The ids of MPI jobs repeat, so add the process that set the variables. A shell may be between.
    pid = os.getppid()
    while _has_variable(pid, task.variable) and (fields := _stat(pid)):
        pid = int(fields[1])
    return f"{task.launch} {process_name(pid)}"


def generation() -> str:
    """A value that changes when torchrun restarts this host's ranks."""
    names = ("TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
    return "/".join(os.environ.get(name, "") for name in names)


def process_name(pid: int | None = None) -> str:
    """`host:pid:start`, which no later process has, even if it gets the same pid.

    The start is in ticks since boot. psutil's `create_time` would move with the system clock.
    """
    pid = pid or os.getpid()
    fields = _stat(pid)
    return f"{platform.node()}:{pid}:{fields[19] if fields else ''}"


def pid_of(name: str) -> int:
    """The pid in a `process_name`."""
    return int(name.rsplit(":", 2)[1])


def is_running(name: str) -> bool:
    """Whether the process with this `process_name` is alive, and not a zombie."""
    pid = pid_of(name)
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return process_name(pid) == name and _stat(pid)[:1] != ["Z"]


def starter() -> str:
    """The process that starts this job's ranks here: torchrun, a parent, or this one."""
    return process_name(_starter_pid())


def ancestors() -> set[str]:
    """The processes above this one, if it is a worker that one of them started."""
    if _starter_pid() == os.getpid() and "LOCAL_RANK" not in os.environ:
        return set()
    found, pid = set(), os.getppid()
    while pid > 0:
        found.add(process_name(pid))
        pid = int(fields[1]) if (fields := _stat(pid)) else 0
    return found


def _starter_pid() -> int:
    """The pid of torchrun or of a multiprocessing parent, and otherwise our own."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.getppid()
    if parent := multiprocessing.parent_process():
        return parent.pid or os.getppid()
    # A spawned child imports the script, and any watch() at its top, before it knows its parent.
    is_child = any(word.startswith(_CHILD_COMMANDS) for word in sys.orig_argv)
    return os.getppid() if is_child else os.getpid()


def _has_variable(pid: int, name: str) -> bool:
    """Whether a process was started with this variable set."""
    try:
        return f"\0{name}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False


def _stat(pid: int) -> list[str]:
    """/proc/PID/stat from the state on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


class Task(NamedTuple):
    """One of several processes that `mpirun` or `srun` started together."""

    rank: int
    world_size: int
    launch: str
    """The id that all of the processes share. It is empty if `mpirun` gives none."""
    variable: str
    """The environment variable that holds the rank."""
    shares_host: bool


def scheduler_task() -> Task | None:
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
