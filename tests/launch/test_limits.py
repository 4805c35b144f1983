"""`sidecar run` at the limits: of the disk, of open files, of models, and of patience."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from sidecar.launch import summary
from sidecar.protocol.launch import LINK_CLOSED, LINK_OPENED, Destination, Report
from sidecar.terms.reports import ATTACHED, IDLE_SITES, UNRECORDED
from tests.client.rig import SIDECAR, accounts, private_sidecars, wait_for


def counts(said):
    return tuple(map(int, re.search(r"(\d+) steps? stored.*, (\d+) dropped", said).groups()))


MANY_MODELS = """
from sidecar.client import open_link
from sidecar.protocol.launch import RecordConfig, Destination
from tests.client.fakes import send
link = open_link(Destination(out="lr:0.1", on_full="block"), RecordConfig(every=1))
for number in range(1100):
    link.event("sites", {"model": f"Net_{number}", "sites": ["rnn.l0"]})
    link.event("not_captured", {"model": f"Net_{number}", "site": "cell", "reason": "hidden"})
    send(link, 0, model=f"Net_{number}")
"""


def test_the_summary_of_very_many_models_is_short_and_adds_up(rig):
    status, output = rig.sidecar("run", "--out", "lr:0.1", sys.executable, "-c", MANY_MODELS)
    assert status == 0 and sum(counts(output)) == 1100 and len(output.splitlines()) < 30, output
    assert "and 1092 more models" in output and "sidecar inspect lr:0.1" in output


NEAR_THE_LIMIT = """
import os, resource, sys
from sidecar.client import open_link
from sidecar.protocol.descriptors import TooManyOpenFiles
from sidecar.protocol.launch import RecordConfig, Destination
from tests.client.fakes import send
resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
held = []
while len(held) < 128 and (not held or held[-1] < 127):
    held.append(os.open(os.devnull, os.O_RDONLY))
for free in range(25):
    try:
        send(open_link(Destination(out="run"), RecordConfig()), 0)
        break
    except TooManyOpenFiles as error:
        print(error, file=sys.stderr)
    os.close(held.pop())
"""


def test_near_the_limit_of_open_files_a_link_is_refused_or_works(rig):
    trainer = rig.start(sys.executable, "-c", NEAR_THE_LIMIT)
    assert trainer.wait(120) == 0, trainer.said
    lines = trainer.said.splitlines()
    assert len(lines) == 24 and all("ulimit -n" in x for x in lines)
    wait_for(lambda: not private_sidecars(rig.run))
    assert accounts(rig.run) == ([0], {})


@pytest.mark.parametrize("words", [("run", "true"), ("serve", "--bind", "ipc://socket")])
def test_a_command_with_too_few_files_says_so(rig, words):
    limited = ("sh", "-c", 'ulimit -n 16; exec "$@"', "sh")
    process = rig.start(*limited, *SIDECAR, words[0], "--out", "run", *words[1:])
    assert process.wait(120) == 1 and "ulimit -n" in process.said
    assert "Traceback" not in process.said and not rig.run.exists()


def test_a_second_ctrl_c_ends_the_wait_for_an_absent_sidecar_quietly(rig):
    rig.set(close_wait=100)
    waits = "import atexit; atexit.register(print, 0, flush=True)"
    script = (
        "from sidecar.client import open_link; from sidecar.protocol.launch import *; "
        "from tests.client.fakes import send; "
        f"link = open_link(Destination(connect={rig.address!r}, on_full='block'), RecordConfig()); "
        f"send(link, 0); {waits}"
    )
    launcher = rig.start(*SIDECAR, "run", "--connect", rig.address, sys.executable, "-c", script)
    launcher.answer()
    wait_for(lambda: "waiting, because" in launcher.said)
    os.killpg(launcher.pid, signal.SIGINT)
    launcher.wait(60)
    assert counts(launcher.said) == (0, 1) and "KeyboardInterrupt" not in launcher.said


def test_a_killed_launcher_leaves_no_temporary_file(rig):
    launcher, temporary = rig.launch(), Path(rig.environment["TMPDIR"])
    assert list(temporary.iterdir())
    launcher.kill()
    launcher.stdin.close()
    wait_for(lambda: not list(temporary.iterdir()))


@pytest.mark.parametrize(
    ("told", "cause"),
    [
        ({}, "no Python process of the command was seen to import torch"),
        ({ATTACHED: {}}, "no backward pass ran"),
        ({ATTACHED: {}, UNRECORDED: {"reason": "too many"}}, "not recorded: too many"),
        ({LINK_OPENED: {"to": "ipc://a"}}, "reached a site"),
        ({LINK_OPENED: {"to": "ipc://a"}, IDLE_SITES: {"sites": ["rnn.l0"]}}, "none: rnn.l0"),
    ],
)
def test_an_empty_run_is_given_its_own_cause(capsys, told, cause):
    reports = [Report("", kind, detail) for kind, detail in told.items()]
    if LINK_OPENED in told:
        closed = {"to": "ipc://a", "chosen": 0, "stored": 0, "undelivered": 0}
        reports.append(Report("", LINK_CLOSED, closed))
    summary.show(reports, Destination(connect="ipc://a"), None, 0, 0, [], None)
    assert cause in capsys.readouterr().err
