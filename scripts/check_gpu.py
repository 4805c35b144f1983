"""Checks the CUDA path on this machine's GPU, most important things first, and sums them up."""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

NEEDED = "torch numpy pandas pyarrow zmq msgspec click rich plotly pytest hypothesis"
PYTEST = ["-m", "pytest", "-m", "cuda", "-q", "-rfE", "--tb=short", "--color=no"]
PYTEST += ["-p", "no:cacheprovider"]
ROWS = "noise,every,baseline,defaults-early,standby,clamp,signals,memory-peak"
FOLDER = Path("tests/hooks/cuda")
FIRST = [FOLDER / f"test_{name}.py" for name in ("training", "faults", "no_waiting")]


@dataclass
class Stage:
    """A Python process, which is interrupted after `limit` seconds."""

    title: str
    limit: int
    arguments: list[str | Path]
    quick: list[str]
    """Further arguments that leave only a sample of its work."""


STAGES = [
    Stage(
        "Training is unchanged, gradients are right, nothing waits, a whole job is stored",
        120,
        [*PYTEST, *FIRST, *sorted(set(FOLDER.glob("test_*.py")) - set(FIRST))],
        ["-k", "test_packed_batches"],
    ),
    Stage(
        "Every form of module and rule, pinning and CUDA graphs",
        180,
        [*PYTEST, "tests/hooks", "--ignore", FOLDER],
        ["-k", "test_float32_takes_other_kernels"],
    ),
    Stage(
        "What recording costs",
        200,
        ["scripts/benchmarks/training.py", "--device", "cuda", "--rows", ROWS],
        ["--quick"],
    ),
]


def describe_machine() -> str:
    """The card and the versions. Exits with the reason if nothing can be checked here."""
    missing = [name for name in NEEDED.split() if not importlib.util.find_spec(name)]
    if missing:
        names = ", ".join(missing).replace("zmq", "pyzmq")
        sys.exit(f"{sys.executable} lacks {names}. Install them, or add them to PYTHONPATH")
    import torch

    if torch.__version__ < (2, 11):
        sys.exit(f"this check needs torch 2.11 or newer, and found {torch.__version__}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was checked")
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )


def run(stage: Stage, quick: bool) -> tuple[int, str]:
    """Runs a stage and shows its output as it comes. Returns its exit status and that output."""
    command = ["timeout", "--foreground", "--signal=INT", "--kill-after=10", str(stage.limit)]
    command += [sys.executable, *map(str, stage.arguments), *(stage.quick if quick else [])]
    output = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while chunk := os.read(process.stdout.fileno(), 4096):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            output += chunk
    return process.returncode, output.decode(errors="replace")


def summarize(stage: Stage, status: int, output: str, seconds: float) -> list[str]:
    """The verdict, the tests that failed or the benchmark's tables, and the last line."""
    verdict = "passed"
    if status:
        verdict = "RAN OUT OF TIME" if seconds >= stage.limit else f"FAILED (status {status})"
    lines = output.strip().splitlines()
    kept = [line for line in lines[:-1] if not line or line.startswith(("FAILED", "ERROR", "| "))]
    details = "\n".join(kept + lines[-1:]).strip()
    return ["", f"**{stage.title}: {verdict}** in {seconds:.0f} s", "", details]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run only a sample of each stage")
    quick = parser.parse_args().quick
    summary, failed = [describe_machine()], False
    if quick:
        summary.append("Quick mode: a sample of each stage, whose figures mean nothing.")
    print(*summary, sep="\n")
    for number, stage in enumerate(STAGES, 1):
        print(f"\n[{number}/{len(STAGES)}] {stage.title} (at most {stage.limit} s)", flush=True)
        start = time.monotonic()
        status, output = run(stage, quick)
        summary += summarize(stage, status, output, time.monotonic() - start)
        failed |= status != 0
    print("\n----- Summary, to paste into a report -----\n", *summary, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
