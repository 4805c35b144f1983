"""`sidecar.examine`, in this process."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import sidecar
from sidecar.notebook.scratch import Scratch
from sidecar.terms.errors import UsageError
from tests.client.rig import private_sidecars
from tests.readers.commands import TAG
from tests.readers.commands import sidecar as command


def halving():
    """Its state stays 0, so each timestep back multiplies the gradient by exactly 0.5."""
    model = nn.RNN(2, 3, bias=False)
    model.weight_hh_l0.data = 0.5 * torch.eye(3)
    return model


def backward(model):
    model(torch.zeros(20, 4, 2))[0].sum().backward()  # a loss at every timestep


@pytest.fixture(scope="module")
def result():
    model = halving()
    with sidecar.examine(model, tensors=True) as result:
        backward(model)
    return result


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folders of examinations."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("grad-sidecar-examine-*"))


def test_one_backward_pass_gives_the_curve_and_the_horizon(result):
    (site,) = result.diagnose().sites
    assert (site.horizon, site.decay) == (7, pytest.approx(0.5))
    expected = 2 - 0.5 ** np.arange(19, -1, -1)  # 1 + 1/2 + 1/4 + ..., from each later timestep
    np.testing.assert_allclose(result.tensor(site.site, "h", step=0)[:, 0, 0], expected)
    np.testing.assert_allclose(result.stats(signal="h")["l2"], expected * 12**0.5, rtol=1e-6)
    assert list(result.metrics()["step"]) == [0] and result.plot("decay").data


def test_the_terminal_gets_the_findings_and_which_need_more_steps(result, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = " ".join(str(result).split())
    assert text.startswith("examine(RNN): ") and "forgets after 7 timesteps" in text
    assert "`spike` needs 11, and there was only one step" in text
    assert "`vanishing`, `truncated` and `learning_rate` need more steps" in text
    assert "--" not in text and "grad-sidecar-examine" not in text


def test_a_notebook_gets_findings_and_figures_with_no_script(result):
    html = result._repr_html_()
    page = ElementTree.fromstring(html.replace("<br>", "<br/>"))
    assert "forgets after 7 timesteps" in "".join(page.itertext())
    decay, _ = page.findall(".//{*}svg")
    line, _ = [path.get("d") for path in decay.findall("{*}path") if path.get("fill")]
    heights = [float(point.split()[1]) for point in line.split("M")[1].split("L")[1:]]
    # A constant decay is a straight line on a log scale, and SVG's y grows downward.
    assert len(heights) == 19 and heights[1] > heights[0]
    np.testing.assert_allclose(np.diff(heights), heights[1] - heights[0], atol=0.2)
    assert "<script" not in html and len(html) < 20_000


def test_it_is_saved_as_a_run_and_compared_like_one(result, tmp_path):
    saved = result.save(tmp_path / "runs" / "a")
    assert saved.stats().equals(result.stats())
    assert command("verify", saved.path).exit_code == 0
    assert "forgets after 7" in command("inspect", saved.path).stdout
    assert "same" in str(sidecar.compare(result, saved.path))
    with pytest.raises(UsageError, match="is in the way"):
        result.save(saved.path)


def test_reports_and_exports_outlast_it(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert result.report().resolve() == tmp_path / "report.html"
    assert result.export().folder.resolve().parent == tmp_path


def test_an_error_in_the_block_keeps_the_steps_and_leaves_nothing_behind(scratch):
    model, forward = halving(), nn.RNN.forward
    with pytest.raises(ZeroDivisionError), sidecar.examine(model, name=TAG) as result:
        for _ in range(5):
            backward(model)
        with pytest.raises(UsageError, match="still recording"):
            result.stats()
        assert "still recording" in repr(result) and result._repr_html_() is None
        (pid,) = private_sidecars(scratch()[0] / "run")
        raise ZeroDivisionError
    assert nn.RNN.forward is forward and not Path(f"/proc/{pid}").exists()
    assert (result.state, len(result.steps())) == ("finished", 5)
    (note,) = [each for each in result.diagnose().findings if each.code == "few_steps"]
    assert note.evidence == {"steps": 5, "needed": {"spike": 11}}
    assert "<script" not in result._repr_html_()
    with pytest.raises(UsageError, match="has ended"), result:
        pass
    summary = result.summary()
    del result
    gc.collect()
    assert "forgets after 7" in str(summary) and scratch()
    del summary
    gc.collect()
    assert not scratch()


def test_findings_name_the_keywords_that_the_user_can_type():
    model = nn.Linear(2, 2)
    with sidecar.examine(model) as result:
        model(torch.ones(2)).sum().backward()
    (finding,) = [each for each in result.diagnose().findings if each.code == "empty_run"]
    assert "sites=" in finding.fix and "--" not in finding.fix


def test_a_wrong_argument_leaves_nothing_behind(scratch):
    with pytest.raises(UsageError, match="typo"):
        sidecar.examine(halving(), sites="typo")
    assert not scratch()


def test_the_folder_of_a_killed_process_goes_and_that_of_a_live_one_stays(scratch):
    alive = Scratch()
    abandoned = Path(tempfile.mkdtemp(prefix="grad-sidecar-examine-")) / "run"
    for run in (alive.run, abandoned):
        run.mkdir()
        (run / "run.json").touch()
    Scratch().remove()
    assert scratch() == [alive.run.parent]


def test_a_forked_worker_leaves_its_parents_folder_alone(scratch):
    folder = Scratch()
    if not (pid := os.fork()):
        folder.remove()
        os._exit(0)
    os.waitpid(pid, 0)
    assert scratch() == [folder.run.parent]


def test_importing_the_package_loads_neither_torch_nor_pandas():
    program = (
        "import sys, sidecar; assert 'examine' in dir(sidecar);"
        "print({'torch', 'pandas', 'pyarrow', 'numpy'} & set(sys.modules));"
        "sidecar.open_run; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"set()", b"False"]
    assert all(callable(getattr(sidecar, name)) for name in sidecar.__all__)
    assert not hasattr(sidecar, "typo")
