"""Follows each guide as a reader would: its `console` and `python` blocks, in order.

In a `console` block, the lines after `$ command` must be in that command's output. `...` stands for
lines left out. Whole numbers must be exact. Others vary with the processor, and must be close.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from tests.client.rig import free_port, without_forecast
from tests.environment import ROOT
from tests.hooks.processes import forked_python
from tests.readers.commands import sidecar

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
INEXACT = r"(?<![\w.])\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)(?!\.?\d)"
LOCAL_RANKS = {  # on loopback, on any number of cores, and in a container
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def is_close(shown, printed):
    """Within a quarter, or for a very large or small number within a tenth of its exponent."""
    if 0.001 <= shown <= 0.02 and abs(shown - printed) <= 0.003:  # a loss that is nearly gone
        return True
    if not (shown and printed):
        return shown == printed
    return abs(math.log10(printed / shown)) <= 0.1 * max(1, abs(math.log10(shown)))


def is_in(shown, output):
    shown, output = (" ".join(re.sub("[▁-█]+|─+", "", text).split()) for text in (shown, output))
    parts = re.split(f"({INEXACT})", shown)
    pattern = f"({INEXACT})".join(map(re.escape, parts[::2]))
    return any(
        all(map(is_close, map(float, parts[1::2]), map(float, found.groups())))
        for found in re.finditer(rf"(?<!\S){pattern}(?!\S)" if shown else "", output)
    )


def run(command, folder):
    if command.startswith("sidecar inspect"):  # a process of its own would add a second
        result = sidecar(*shlex.split(command)[1:], columns=100)
        assert result.exit_code == 0, result.output
        return result.stdout
    path = os.pathsep.join(map(str, [folder, Path(sys.executable).parent, os.environ["PATH"]]))
    env = os.environ | {"PATH": path, "COLUMNS": "100"} | LOCAL_RANKS
    done = subprocess.run(
        ["bash", "-c", command], cwd=folder, env=env, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + without_forecast(done.stderr)


def follow(page, folder):
    (folder / "scripts").symlink_to(ROOT / "scripts")
    (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(forked_python())} "$@"')
    (folder / "python").chmod(0o755)
    text = page.read_text().replace(":5555", f":{free_port()}")
    blocks = re.findall(r"^```(console|python)\n(.*?)^```", text, re.S | re.M)
    for kind, block in blocks:
        if kind == "python":
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "grad-sidecar")
                exec(block, {})
            continue
        for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            output = run(command, folder)
            for part in re.split(r"^\s*\.\.\.$", shown, flags=re.M):
                assert is_in(part, output), f"{command} printed:\n{output}"
    return len(blocks)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_shows_what_its_commands_print(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "mpirun" in page.read_text() and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    assert follow(page, tmp_path)


def test_a_wrong_number_in_a_guide_is_noticed():
    output = "x at step 137, timestep 12: loss 1.384, where 5e-30 arrives"
    assert is_in("step 137, timestep 12: loss 1.39,\n  where 2e-29 arrives", output)
    for wrong in ("timestep 13:", "at step 13", "loss 0.384,", "where 5e-03"):
        assert not is_in(wrong, output)
