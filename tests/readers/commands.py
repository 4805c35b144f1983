"""Running the reading commands, and the runs that they must all cope with."""

import json

import numpy as np
from click.testing import CliRunner

from sidecar.cli.main import main
from tests.readers.synthetic import Builder, Signal, decaying

TAG = "</script><script>console.error('ran')</script>"
HOSTILE = [TAG, "<script>", "[red]", "[/red]", "\x1b[31m$x$ <b>&amp;"]


def sidecar(*arguments, columns=200, **options):
    """Any error that would reach a user as a traceback fails the test."""
    runner = CliRunner(env={"COLUMNS": str(columns)}, **options)
    return runner.invoke(main, list(map(str, arguments)), catch_exceptions=False)


def eventful_run(path, sites=("rnn.l0",), model="Net"):
    """Decay 0.9, a spike at step 3, and a NaN at step 5, rank 1, sample 1, timestep 17."""
    with Builder(path, world_size=2, tensors=True) as run:
        for step in range(6):
            for rank in (0, 1):
                grad, forward = decaying(0.9, scale=50 if (step, rank) == (3, 1) else 1), None
                if (step, rank) == (5, 1):
                    grad[:, 1], forward = np.nan, (slice(17, None), 1)
                signals = [
                    Signal(site, name, grad, forward=forward)
                    for site in sites
                    for name in ("h", "gate.f", f"param.{site}")
                ]
                run.record(step, *signals, rank=rank, model=model)
        run.drop(6, rank=1, model=model, reason=sites[-1])
        run.event("not_captured", json.dumps({"site": sites[0], "reason": sites[-1]}))
    return path
