"""Trains sick and healthy models under `sidecar run`, and prints truth against finding.

A score is the final loss as a share of that of a model that ignores its input. The exit status is 1
if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from tasks import TASKS
from trial import Trial, try_task

MOST_FALSE_ALARMS, FEWEST_RIGHT = 1 / 20, 9 / 10


def row(trials: list[Trial]) -> str:
    """One task over its seeds. A score is the median."""
    found = Counter(" + ".join(trial.alarms) or "none" for trial in trials if trial.counts)
    said = [f"{codes} ({count})" for codes, count in found.most_common()]
    for trial in trials:
        if not trial.counts:
            turn = "did not learn" if trial.is_healthy else "learnt"
            said.append(f"seed {trial.seed} {turn}: {' + '.join(trial.alarms) or 'none'}")
    score = statistics.median(trial.score for trial in trials)
    fixed = ", ".join(f"{t.fixed_score:.2g}" for t in trials if t.fixed_score is not None)
    first = trials[0]
    return f"| {first.name} | {first.task.truth} | {'; '.join(said)} | {score:.2g} | {fixed} |"


def summarise(trials: list[Trial]) -> bool:
    """Prints the totals, and returns whether they meet the targets."""
    healthy = [trial for trial in trials if trial.counts and trial.is_healthy]
    sick = [trial for trial in trials if trial.counts and not trial.is_healthy]
    fixed = [trial for trial in trials if trial.fixed_score is not None]
    false_alarms = sum(not trial.is_right for trial in healthy)
    right = sum(trial.is_right for trial in sick)
    rescued = sum(trial.is_rescued for trial in fixed)
    print(f"\nHealthy runs with a warning: {false_alarms} of {len(healthy)}")
    print(f"Sick runs with the right cause: {right} of {len(sick)}")
    print(f"Fixes that rescued the run: {rescued} of {len(fixed)}")
    return (
        false_alarms <= MOST_FALSE_ALARMS * len(healthy)
        and right >= FEWEST_RIGHT * len(sick)
        and rescued == len(fixed)
    )


def try_seeds(seeds: list[int], folder: Path, name: str) -> list[Trial]:
    return [try_task(name, seed, folder) for seed in seeds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of: {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="keeps the runs, and uses those that it has")
    parser.add_argument("--jobs", type=int, default=1, help="tasks to train at once")
    options = parser.parse_args()
    if unknown := set(options.tasks).difference(TASKS):
        parser.error(f"no task is called {', '.join(sorted(unknown))}. --help lists them")

    print("| Task | Truth | Warnings (runs) | Score | After the fix |\n|---|---|---|---|---|")
    trials = []
    pool = ProcessPoolExecutor(options.jobs, get_context("spawn"))
    with tempfile.TemporaryDirectory() as temporary, pool:
        folder = options.out or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        spread = pool.map if options.jobs > 1 else map
        for some in spread(partial(try_seeds, options.seeds, folder), options.tasks or TASKS):
            print(row(some), flush=True)
            trials += some
    return 0 if summarise(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
