"""The code in the README and the docs runs, and their links lead somewhere."""

import math
import re
import runpy
import shutil
import warnings

import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from tests.environment import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))  # test_guides.py runs their blocks


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(3, 8, 2)

    model, out = Net(), tmp_path_factory.mktemp("docs") / "a"
    with watch(model, out=out, signals="all", tensors=True):
        for _ in range(21):
            model.rnn(torch.randn(12, 4, 3))[0].square().mean().backward()
    return out


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_python_blocks(page, run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "runs" / "a")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    with warnings.catch_warnings(record=True) as caught:
        for block in blocks(page):
            exec(compile(block, page.name, "exec"), names)
    assert not [warning for warning in caught if "grad-sidecar" in str(warning.message)]


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:] + GUIDES]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_the_overflow_example():
    train = runpy.run_path(ROOT / "scripts/examples/overflow.py")["train"]
    first, *later = train(per_timestep=False)
    assert math.isfinite(first) and all(map(math.isnan, later))
    assert all(map(math.isfinite, train(per_timestep=True)))
