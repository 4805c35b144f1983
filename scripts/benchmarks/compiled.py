"""What recording adds to a hand-written LSTM under `torch.compile`, as a table in Markdown.

Compiling 100 timesteps takes minutes, so one process does all, and its thread's CPU time is taken.
"""

import argparse
import statistics
import time
from typing import Any

import models
import torch
from timing import keep_freed_memory
from training import against, line, sidecar, table

from sidecar.hooks import capture, watch

SHAPE = STEPS, BATCH, INPUTS, HIDDEN = 100, 32, 64, 128
_TURNS, _TURN = 10, 12
_EARLY, _LATER = 1000, 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    backend = parser.parse_args().backend
    keep_freed_memory()
    torch.set_num_threads(1)
    model = models.HandWritten(INPUTS, HIDDEN)
    x, slope = torch.randn(STEPS, BATCH, INPUTS), torch.randn(STEPS, BATCH, HIDDEN)

    def seconds(steps: int) -> list[float]:
        times = []
        for _ in range(steps):
            start = time.thread_time()
            model.zero_grad()
            (model(x) * slope).sum().backward()
            times.append(time.thread_time() - start)
        return times

    eager = statistics.median(seconds(_TURN))
    model.compile(backend=backend)
    with capture(model) as grads:  # a graph is copied while it is compiled
        seconds(1)
    if grads.approximate or not len(grads):
        raise SystemExit("the record is not exact, so the figures would be void")

    with sidecar() as address:

        def watched(name: str, steps: int, **options: Any) -> list[float]:
            with watch(model, connect=address, name=name, **options):
                return seconds(steps)

        plain, ratios = [], []
        for turn in range(_TURNS):
            plain.append(statistics.median(seconds(_TURN)))
            ratios.append(
                statistics.median(watched(f"turn {turn}", _TURN, every=10**9)) / plain[-1]
            )
        times = watched("defaults", _EARLY + _LATER)

    def average(steps: range) -> float:
        """Each ten steps are compared with their own unrecorded ones, as the load may vary."""
        tens = (times[start : start + 10] for start in steps[::10])
        return unrecorded * statistics.mean(statistics.mean(t) / statistics.median(t) for t in tens)

    unrecorded = statistics.median(ratios)
    table(f"Hand-written LSTM, {backend}", SHAPE)
    line("Eager, unwatched", f"{1e3 * eager:.0f} ms")
    line("Compiled, unwatched", f"{1e3 * statistics.median(plain):.0f} ms")
    line("A step that is not recorded", against(unrecorded, 1.03))
    line("At the defaults, first 1,000 steps", against(average(range(_EARLY)), 1.2))
    line("At the defaults, later", against(average(range(_EARLY, _EARLY + _LATER)), 1.2))


if __name__ == "__main__":
    main()
