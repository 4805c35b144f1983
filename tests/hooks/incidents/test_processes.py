"""Incidents under `sidecar run`: with several ranks, and when the process dies at once."""

import json

from sidecar.readers import open_run
from tests.hooks.incidents.runs import BAD, SAMPLE, T, place
from tests.hooks.processes import SCRIPTS, launched
from tests.readers.commands import sidecar


def test_the_rank_that_caused_it_is_named(tmp_path):
    done = launched(tmp_path, "", SCRIPTS / "incidents.py", "ddp", ranks=2)
    assert done.stderr.count("a spike") == done.stderr.count("NaN or infinity") == 1
    run = open_run(tmp_path)
    assert run.aggregate(steps=BAD).ranks.eq(2).all() and len(run.metrics()) == 2 * (BAD + 5)
    assert run.steps().status.eq("stored").all()
    found = json.loads(sidecar("inspect", tmp_path, "--json").stdout)
    [spike], first = found["spikes"], found["first_nonfinite"]
    keys = ("step", "rank", "sample", "t")
    assert [spike[key] for key in keys] == [BAD, 1, SAMPLE, T]
    assert [first[key] for key in keys] == [BAD + 3, 1, SAMPLE, T]
    assert (first["update"], first["micro"], first["ranks"]) == (BAD + 3, 0, [1])


def test_a_process_that_is_killed_right_after_leaves_its_incident(tmp_path):
    for when, is_stored in (("backward", True), ("forward", False)):
        out = tmp_path / when
        assert launched(out, "", SCRIPTS / "incidents.py", when, check=False).returncode == 137
        run = open_run(out)
        first = run.diagnose().first_nonfinite
        assert place(first) == (BAD, 0, SAMPLE, T, "input") and first.site == "rnn.l0"
        assert (BAD in set(run.steps().step)) == is_stored
