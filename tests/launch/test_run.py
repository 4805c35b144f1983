"""`sidecar run` around commands that need no torch."""

import json
import os
import signal
import sys

import pytest

from sidecar.store.snapshot import open_snapshot
from tests.client.rig import (
    FAKE_RANK,
    SIDECAR,
    accounts,
    events,
    is_running,
    private_sidecars,
    wait_for,
)
from tests.environment import ROOT


def test_streams_and_status_pass_through_and_nothing_recorded_is_said(rig):
    script = "import sys; print(input(), sys.argv[1:]); print('oh', file=sys.stderr); sys.exit(7)"
    launcher = rig.start(*SIDECAR, "run", sys.executable, "-c", script, "--out", "a b")
    assert launcher.communicate("in\n", 120)[0] == "in ['--out', 'a b']\n"
    assert launcher.returncode == 7
    assert launcher.said.splitlines() == [
        "oh",
        "grad-sidecar: nothing was recorded before the command failed with status 7",
    ]
    [run] = (rig.folder / "runs").iterdir()
    assert open_snapshot(run).state == "finished" and not private_sidecars(run)
    [ended] = events(run, "command_ended")
    assert (ended["status"], ended["signal"], ended["stopped"]) == (7, None, False)


def test_a_command_that_cannot_be_started_names_the_fix(rig):
    (rig.folder / "train").write_text("print(1)")
    (rig.folder / "train").chmod(0o755)
    status, output = rig.sidecar("run", "--out", rig.run, "--", "./train")
    assert status == 1 and "cannot start ./train" in output and "its interpreter" in output
    assert not private_sidecars(rig.run)


def test_a_folder_with_a_run_needs_resume_and_the_same_job(rig):
    def launch(*options, steps):
        return rig.sidecar("run", "--out", "run", *options, "--", *FAKE_RANK, "{}", steps)

    status, output = launch("--job", "a", steps="steps 0 3")
    assert status == 0 and "3 steps stored in run, 0 dropped" in output
    assert output.endswith("next: sidecar inspect run\n")
    status, output = launch(steps="steps 0 1")
    assert status == 1 and "--resume" in output
    status, output = launch("--resume", "--job", "b", steps="steps 0 1")
    assert status == 1 and "job 'a' and not 'b'" in output
    status, output = launch("--resume", steps="steps 2 4")
    assert status == 0 and "2 steps stored" in output
    assert [accounts(rig.run, attempt=n)[0] for n in (0, 1)] == [[0, 1, 2], [2, 3]]
    manifest = open_snapshot(rig.run).manifest
    assert manifest["job"] == "a" and manifest["command"][-1] == "steps 2 4"


def test_ctrl_c_leaves_a_whole_run(rig):
    launcher = rig.launch()
    launcher.do("steps 0 5")
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(120) == 130
    assert open_snapshot(rig.run).state == "finished" and accounts(rig.run) == ([0, 1, 2, 3, 4], {})
    assert events(rig.run, "rank_closed") and "5 steps stored" in launcher.said
    assert not launcher.ring.exists() and not private_sidecars(rig.run)


@pytest.mark.parametrize("to", ["launcher", "rank", "every process", "launcher, with serve"])
def test_sigterm_stops_a_job_and_loses_no_rank(rig, to):
    sidecar = rig.serve() if "serve" in to else None
    launcher = rig.launch(where=sidecar and ("--connect", rig.address))
    launcher.do("steps 0 2")
    launcher.do("acked")
    pids = [launcher.rank_pid if to == "rank" else launcher.pid]
    if to == "every process":  # as Slurm does
        pids += [launcher.rank_pid, *private_sidecars(rig.run)]
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    assert launcher.wait(120) == 143 and (sidecar is None or sidecar.stop() == 0)
    assert accounts(rig.run) == ([0, 1], {}) and open_snapshot(rig.run).state == "finished"
    assert not events(rig.run, "rank_lost") and len(events(rig.run, "rank_stopped")) == 1
    assert events(rig.run, "command_ended")[-1]["stopped"]
    assert sidecar or "stopped by SIGTERM" in launcher.said
    assert "without closing" not in launcher.said and "again" not in launcher.said


def test_the_command_starts_without_waiting_for_its_sidecar(rig):
    (rig.folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "while 'sidecar.server' in sys.orig_argv and not os.path.exists('started'):\n"
        "    time.sleep(0.01)\n"
    )
    script = f"touch started; {' '.join(FAKE_RANK)} '{{}}' 'steps 0 2'"
    words = ("run", "--out", "run", "--", "sh", "-c", script)
    status, output = rig.sidecar(*words, PYTHONPATH=f"{rig.folder}:{ROOT}")
    assert status == 0 and accounts(rig.run) == ([0, 1], {}), output


def test_secrets_reach_no_file_of_the_run(rig):
    rank = (*FAKE_RANK, "{}", "steps 0 1")
    words = ("run", "--out", "run", "--", "env", "HF_TOKEN=hush", *rank)
    assert rig.sidecar(*words)[0] == 0
    assert open_snapshot(rig.run).manifest["command"][:2] == ["env", "HF_TOKEN=***"]
    assert not any(b"hush" in path.read_bytes() for path in rig.run.rglob("*") if path.is_file())


def test_a_clamp_that_never_reaches_the_script_fails_and_is_named(rig):
    job = ("env", f"PYTHONPATH={ROOT}", *FAKE_RANK, "{}", "steps 0 1")
    status, output = rig.sidecar("run", "--out", "run", "--clamp", "rnn:c=1.5", "--", *job)
    assert status == 1 and "--clamp rnn:c=1.5 was never applied" in output


COUNTS_SIGNALS = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print(number, flush=True))
print(0, flush=True)
sys.stdin.read()
"""


def test_each_signal_reaches_the_command_once(rig):
    launcher = rig.start(*SIDECAR, "run", "--out", "run", sys.executable, "-c", COUNTS_SIGNALS)
    launcher.answer()
    launcher.send_signal(signal.SIGTERM)
    assert launcher.answer() == signal.SIGTERM
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.answer() == signal.SIGINT
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.answer() == signal.SIGUSR1
    assert launcher.finish() == 0 and launcher.stdout.read() == ""


@pytest.mark.parametrize("ending", ["kill -9 $$", "exit 0"])
def test_ranks_that_outlive_the_command(rig, ending):
    """They are ended if it was killed, and waited for if it left them running on purpose."""
    rank = f"{' '.join(FAKE_RANK)} '{{}}' 'steps 0 2'"
    script = f"exec 3<&0; setsid {rank} <&3 & until [ -e go ]; do sleep 0.05; done; {ending}"
    launcher = rig.start(*SIDECAR, "run", "--out", rig.run, "--", "sh", "-c", script)
    rig.strays.append(pid := launcher.answer())
    launcher.answer()
    (rig.folder / "go").touch()
    wait_for(lambda: "1 rank that outlived the command" in launcher.said)
    if ending == "exit 0":
        launcher.do("steps 2 3")
        assert launcher.finish() == 0 and accounts(rig.run) == ([0, 1, 2], {})
    else:
        assert launcher.wait(120) == 137 and accounts(rig.run) == ([0, 1], {})
        assert "rank 0 ended without closing" in launcher.said
    assert not is_running(pid)


TELLS = """
from sidecar.client import open_link
from sidecar.protocol.launch import RecordConfig, Destination
link = open_link(Destination(out="run"), RecordConfig())
link.event("sites", {"model": "Net", "sites": ["[red]", "rnn.l0"]})
link.event("not_captured", {"model": "Net", "site": "cell", "reason": "TorchScript"})
link.event("capture_error", {"model": "\\x1b[2J\\x9b\\nNet", "error": "boom"})
link.drop("Net", 0, 0, 0, "early")
link.close()
link.event("no_match", {"option": "sites", "pattern": "rn", "available": ["[red]", "rnn.l0"]})
"""


def test_the_summary_names_what_was_missed(rig):
    status, output = rig.sidecar("run", "--out", "run", "--", sys.executable, "-c", TELLS)
    assert status == 1
    assert [line.strip() for line in output.splitlines()] == [
        "grad-sidecar: 0 steps stored in run, 1 dropped (1 early)",
        "sites of Net: [red], rnn.l0",
        "not captured: cell of Net: TorchScript",
        "capture failed in \\x1b[2J\\x9b\\nNet: boom",
        "Error: --sites 'rn' matched nothing. Those that exist: [red], rnn.l0",
        "next: sidecar inspect run",
    ]


def test_connect_reports_the_ranks_own_counts(rig):
    words = ("run", "--connect", rig.address, "--", *FAKE_RANK, "{}", "steps 0 3")
    status, output = rig.sidecar(*words, GRAD_SIDECAR_CLOSE_WAIT=0.1)
    assert status == 0 and "0 steps stored" in output and "3 steps not delivered" in output
    sidecar = rig.serve()
    status, output = rig.sidecar(*words)
    assert status == 0 and f"3 steps stored by the sidecar at {rig.address}, 0 dropped" in output
    assert sidecar.stop() == 0 and "3 steps stored" in sidecar.stdout.read()
    assert not (rig.folder / "runs").exists()


def test_a_hidden_sitecustomize_still_runs_and_nothing_of_ours_is_imported(rig):
    (rig.folder / "site").mkdir()
    (rig.folder / "site/sitecustomize.py").write_text("mine = True\nprint('[]')\n")
    script = (
        "import json, sys, sitecustomize; "
        "print(json.dumps([sitecustomize.mine, [n for n in sys.modules if n[:7] == 'sidecar'], "
        "[entry for entry in sys.path if entry.endswith('boot')]]))"
    )
    words = ("run", "--out", "run", "--", sys.executable, "-c", script)
    _, output = rig.sidecar(*words, PYTHONPATH=f"site:{ROOT}")
    assert json.loads(output.splitlines()[2]) == [True, [], []]
    assert "nothing was recorded: no backward pass" in output


@pytest.mark.parametrize("clamp", [(), ("--clamp", "rnn:c=1")])
def test_a_python_without_grad_sidecar_trains_on_unless_it_was_to_be_steered(rig, clamp):
    (rig.folder / "torch.py").touch()
    script = "import sys; sys.modules['sidecar'] = None; import torch; print('trained')"
    status, output = rig.sidecar("run", "--out", "run", *clamp, "--", sys.executable, "-c", script)
    assert "grad-sidecar cannot attach" in output
    assert (status, output.startswith("trained")) == ((1, False) if clamp else (0, True))
