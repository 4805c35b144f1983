import subprocess
import sys

import pytest
from click.testing import CliRunner

from sidecar.cli.main import main
from sidecar.launch.options import parse_clamp, parse_dims
from sidecar.protocol.launch import Clamp


def test_clamps_and_dimensions():
    assert parse_clamp("rnn:c=1.0") == Clamp(("rnn",), ("c",), -1, 1)
    assert parse_clamp("a,b.*:gate.*,h=-1e-3,2") == Clamp(("a", "b.*"), ("gate.*", "h"), -1e-3, 2)
    assert parse_dims(["fc=0", "head.out = -2"]) == {"fc": 0, "head.out": -2}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--evry 2 -- true", "Did you mean"),
        ("--every 0 -- true", "--every"),
        ("--signals cell -- true", "unknown signal 'cell'. Choose from the groups all, state"),
        ("--sites , -- true", "no site was given"),
        ("--time-dim fc -- true", "'fc' is not SITE=N"),
        ("--batch-dim fc=0 --batch-dim fc=1 -- true", "two different"),
        ("--clamp rnn=1 -- true", "is not SITES:SIGNALS=BOUND"),
        ("--clamp rnn:params=1 -- true", "cannot be clamped"),
        *(
            (f"--clamp rnn:c={x} -- true", "the bound")
            for x in ("-1", "0", "nan", "2,1", "big", "")
        ),
        *((f"--loss-scale {x} -- true", "above 0") for x in ("0", "nan", "inf")),
        ("--on-full wait -- true", "'drop', 'block'"),
        ("--out a", "no command was given"),
        ("--out a -- no-such-program", "command not found: no-such-program"),
        ("--out a -- train.py", "python train.py"),
        ("--out /proc/no/run -- true", "cannot write a run to /proc/no/run"),
        ("--out a --connect ipc://b -- true", "not both"),
        ("--resume -- true", "--resume needs --out"),
        ("--key k -- true", "--key goes with --connect"),
        ("--connect tcp://node:1 -- true", "needs a key"),
        ("--connect node -- true", "bad address"),
    ],
)
def test_mistakes_are_explained_before_anything_is_made(tmp_path, monkeypatch, line, complaint):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["run", *line.split()], catch_exceptions=False)
    assert result.exit_code in (1, 2) and complaint in result.output
    assert not list(tmp_path.iterdir())


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "sidecar", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and "keygen" in result.stdout
    assert not imported & {"torch", "pandas", "pyarrow", "numpy", "zmq"}


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["python train.py --lr 1"], "Leave the quotes out: `-- python train.py --lr 1`"),
        (["python a.py | tee log"], "sh -c 'python a.py | tee log'"),
        (["SEED=1", "python", "a.py"], "Put it before `sidecar run`"),
    ],
)
def test_a_command_that_only_a_shell_could_run(words, advice):
    assert advice in CliRunner().invoke(main, ["run", "--", *words]).output


def test_help_leads_with_an_example_and_the_common_options():
    text = CliRunner().invoke(main, ["run", "--help"]).output
    order = ["-- python train.py", "Common options", "--every", "What is recorded", "--on-full"]
    assert sorted(order, key=text.index) == order
