"""Each way to install works outside the checkout, with a compiler and without one."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.client.rig import rig  # noqa: F401
from tests.environment import ROOT

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
COMPILER = shutil.which(sysconfig.get_config_var("CC").split()[0])
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="needs a C compiler")


def call(*words, cwd=None):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_source(to):
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for name in ("sidecar", "hooks", "readers"):
        shutil.copytree(ROOT / name, to / name, True, built)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, to)


def as_wheel(source):
    """The wheel is built from an sdist, as pip builds it when it installs one."""
    call(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source)
    [wheel] = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"sidecar"}
    assert "-cp311-abi3-" in wheel.name or sysconfig.get_config_var("Py_GIL_DISABLED")
    return [wheel]


def as_editable(source):
    return ["--editable", source]


def as_git_url(source):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0")
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "Test"]):
        call("git", *words, cwd=source)
    return [f"git+{source.as_uri()}"]


def install(folder, packaged, compiler):
    """Installs a copy into `folder/venv`, and checks which statistics it got."""
    source, venv = folder / "source", folder / "venv"
    copy_source(source)
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    # Our dependencies are borrowed. A path in a .pth file does not bring the .pth files in it,
    # so the editable install of this checkout stays out.
    [packages] = venv.glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python = venv / "bin/python"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        if not compiler:
            patch.setenv("CC", str(folder / "no-such-compiler"))
        options = (*OFFLINE, "--ignore-installed", "--no-compile", "--no-cache-dir")
        call(python, *PIP[1:], "install", *options, *packaged(source))
        if packaged is not as_editable:
            shutil.rmtree(source)
        ask = (
            "import sys; from sidecar import native; assert 'torch' not in sys.modules; "
            "print(native.__file__, native.statistics_in_use(), sep='\\n')"
        )
        file, in_use = call(python, "-c", ask, cwd=folder).splitlines()
    assert Path(file).is_relative_to(folder)
    assert in_use.startswith("C (" if compiler else "torch ops")
    return venv, packages


@pytest.mark.parametrize(
    ("packaged", "compiler"),
    [
        pytest.param(as_wheel, True, marks=needs_compiler),
        (as_editable, False),  # with one, it is what scripts/setup does, and tests/native checks
    ],
)
def test_the_extension_is_built_if_it_can_be(tmp_path, packaged, compiler):
    install(tmp_path, packaged, compiler)


def test_an_installed_copy_records_a_script_that_has_its_own_hooks(rig):  # noqa: F811
    venv, packages = install(rig.folder, as_git_url, compiler=False)
    python = venv / "bin/python"

    script = (Path(__file__).parent / "launch/train.py").read_text()
    (rig.folder / "train.py").write_text(f"from hooks import A\nfrom readers import B\n{script}")
    (rig.folder / "hooks.py").write_text("A = 1\n")
    (rig.folder / "readers.py").write_text("B = 2\n")
    rig.environment["PYTHONPATH"] = ""
    words = (venv / "bin/sidecar", "run", "--out", "runs/a", "--", python, "train.py", "ddp")
    launcher = rig.start(*words)
    assert launcher.wait(280) == 0, launcher.said

    check = (
        "import pandas, sidecar.readers as ours; rows = pandas.read_parquet('runs/a/aggregate'); "
        "print(len(rows), rows.ranks.min(), len(ours.open_run('runs/a').stats()), ours.__file__)"
    )
    printed = rig.start(python, "-c", check).communicate(timeout=120)[0].split()
    assert printed == ["20", "1", "20", str(packages / "sidecar/readers/__init__.py")]
