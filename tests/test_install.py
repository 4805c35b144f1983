"""Installed outside the checkout, the README's two lines work beside a user's own hooks.py."""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.client.rig import ROOT, free_port, rig  # noqa: F401

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def call(*words, cwd=None):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def copy_source(to):
    for name in ("sidecar", "hooks", "readers"):
        shutil.copytree(ROOT / name, to / name, True, shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, to)


def as_wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    [wheel] = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"sidecar"}
    return wheel


def as_git_url(source):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0")
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "Test"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_records_a_script_that_has_its_own_hooks(rig, packaged):  # noqa: F811
    source, venv = rig.folder / "source", rig.folder / "venv"
    copy_source(source)
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    # Our dependencies are borrowed. A path in a .pth file does not bring the .pth files in it,
    # so the editable install of this checkout stays out.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = venv / "bin/python"
    call(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", packaged(source))
    shutil.rmtree(source)

    script = (Path(__file__).parent / "launch/train.py").read_text()
    (rig.folder / "train.py").write_text(f"from hooks import A\nfrom readers import B\n{script}")
    (rig.folder / "hooks.py").write_text("A = 1\n")
    (rig.folder / "readers.py").write_text("B = 2\n")
    del rig.environment["PYTHONPATH"]
    local = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port")
    torchrun = (python, "-m", "torch.distributed.run", "--nproc-per-node", "2", *local, free_port())
    words = (venv / "bin/sidecar", "run", "--out", "runs/a", "--", *torchrun, "train.py", "ddp")
    launcher = rig.start(*words, GLOO_SOCKET_IFNAME="lo")
    assert launcher.wait(280) == 0, launcher.said

    check = (
        "import pandas, sidecar.readers as ours; rows = pandas.read_parquet('runs/a/aggregate'); "
        "print(len(rows), rows.ranks.min(), len(ours.open_run('runs/a').stats()), ours.__file__)"
    )
    printed = rig.start(python, "-c", check).communicate(timeout=120)[0].split()
    assert printed == ["20", "2", "40", str(packages / "sidecar/readers/__init__.py")]
