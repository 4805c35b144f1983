"""Follows each guide as a reader would: its `console` and `python` blocks, in order.

In a `console` block, the lines after `$ command` must be in that command's output. `...` stands for
lines left out. Numbers and sparklines vary with the processor, so any will do.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.rig import free_port, without_forecast

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
LOCAL_RANKS = {  # on loopback, on any number of cores, and in a container
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def words(text):
    text = re.sub(r"\d(?:[\d.,]*\d)?(?:e[-+]?\d+)?\+?|[▁-█]+|─+", "#", text)
    return " ".join(text.split())


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "COLUMNS": "100"} | LOCAL_RANKS
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + without_forecast(done.stderr)


def follow(page, folder):
    (folder / "scripts").symlink_to(ROOT / "scripts")
    text = page.read_text().replace(":5555", f":{free_port()}")
    blocks = re.findall(r"^```(console|python)\n(.*?)^```", text, re.S | re.M)
    for kind, block in blocks:
        if kind == "python":
            assert "Warning: grad-sidecar" not in run([sys.executable, "-c", block], folder)
            continue
        for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            output = words(run(["bash", "-c", command], folder))
            for part in re.split(r"^\s*\.\.\.$", shown, flags=re.M):
                assert words(part) in output, command
    return len(blocks)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_shows_what_its_commands_print(page, tmp_path):
    if "mpirun" in page.read_text() and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    assert follow(page, tmp_path)
