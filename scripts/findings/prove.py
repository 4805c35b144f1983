"""Records sick and sound trainings at the defaults, and prints truth against finding.

A score is the final loss as a share of that of a model that ignores its input. The exit status is 1
if a target is missed.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from everyday import TRAININGS
from tasks import TASKS
from trial import Trial, prepare, try_one

MOST_FALSE_ALARMS, FEWEST_RIGHT = 1 / 30, 9 / 10
NAMES = [*TRAININGS, *TASKS]


def row(trial: Trial) -> str:
    said = " + ".join(trial.alarms) or trial.status
    if not trial.counts:
        said += " (left out: it did not learn)" if trial.is_sound else " (left out: it learnt)"
    elif not trial.is_right:
        said += " (WRONG)"
    scores = " | ".join("" if x is None else f"{x:.2g}" for x in (trial.score, trial.fixed_score))
    return f"| {trial.name} | {trial.seed} | {trial.truth} | {said} | {scores} |"


def summarise(trials: list[Trial]) -> bool:
    """Prints the totals, and returns whether they meet the targets."""
    sound = [trial for trial in trials if trial.counts and trial.is_sound]
    sick = [trial for trial in trials if trial.counts and not trial.is_sound]
    learning = [trial for trial in sound if trial.truth == "healthy"]
    fixed = [trial for trial in trials if trial.fixed_score is not None]
    false_alarms = sum(not trial.is_right for trial in sound)
    right = sum(trial.is_right for trial in sick)
    overlooked = sum(trial.status == "healthy" for trial in sick)
    confirmed = sum(trial.status == "healthy" for trial in learning)
    rescued = sum(trial.is_rescued for trial in fixed)
    print(f"\nSound runs with a warning: {false_alarms} of {len(sound)}")
    print(f"Runs that learn and are called healthy: {confirmed} of {len(learning)}")
    print(f"Sick runs with the right cause: {right} of {len(sick)}")
    print(f"Sick runs called healthy: {overlooked} of {len(sick)}")
    print(f"Fixes that rescued the run: {rescued} of {len(fixed)}")
    return (
        false_alarms <= MOST_FALSE_ALARMS * len(sound)
        and right >= FEWEST_RIGHT * len(sick)
        and not overlooked
        and rescued == len(fixed)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TRAINING", help=f"of: {', '.join(NAMES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, help="keeps the runs, and uses those that it has")
    options = parser.parse_args()
    if unknown := set(options.names).difference(NAMES):
        parser.error(f"no training is called {', '.join(sorted(unknown))}. --help lists them")

    prepare()
    warnings.filterwarnings("ignore", "Using a target size")  # torch's own, of `loss_broadcast`
    print("| Training | Seed | Truth | Diagnosis | Score | After the fix |" + "\n|" + "---|" * 6)
    trials = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.out or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names or NAMES:
            for seed in options.seeds:
                sys.stdout.flush()  # or the fork would print it again
                trials.append(try_one(name, seed, folder))
                print(row(trials[-1]))
    return 0 if summarise(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
