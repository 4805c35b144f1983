"""What a submodule is called must not change the diagnosis."""

import json

import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(0.5 * torch.eye(4))

    def forward(self, x):
        h = torch.zeros(3, 4)
        for row in x:
            h = torch.tanh(h @ self.w + row)
        return h


class Cell(Loop):
    def forward(self, x, h):
        return torch.tanh(h @ self.w + x)


def unrolled(cell, x):
    h = torch.zeros(3, 4)
    for row in x:
        h = cell(row, h)
    return h


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Names that look like the model itself, a layer, a reverse direction and a loop."""
    torch.manual_seed(0)
    parts = {"l0_reverse": nn.GRUCell(4, 4), "loop0": Cell()}
    net = nn.ModuleDict({"model": Loop(), "a": nn.ModuleDict(parts), "cell": Cell()})
    out = tmp_path_factory.mktemp("structure")
    with watch(net, out=out, every=1, on_full="block"):
        for step in range(5):
            x = torch.randn(20, 3, 4)
            bad = x.clone()
            bad[7, 1, 0] = torch.nan if step == 4 else 0
            states = [unrolled(cell, x) for cell in (net.a.loop0, net.cell)]
            sum([net.model(x), unrolled(net.a.l0_reverse, bad), *states]).sum().backward()
    return open_run(out)


def test_each_site_has_its_own_verdict(run):
    verdicts = {site.site: site.verdict for site in run.diagnose(step=3).sites}
    assert verdicts == dict.fromkeys(
        ["model.loop0", "a.l0_reverse", "a.loop0", "cell"], "vanishing"
    )


def test_a_nan_is_placed_in_the_direction_that_the_cell_runs(run):
    nan = run.diagnose().first_nonfinite
    assert (nan.site, nan.t, nan.sample) == ("a.l0_reverse", 7, 1)


@pytest.mark.parametrize("is_skipped", [False, True])
def test_so_is_one_that_comes_before_any_recorded_step(tmp_path, is_skipped):
    class Net(nn.ModuleDict):
        def forward(self, x):
            return unrolled(self.a.l0_reverse, x)

    net = Net({"a": nn.ModuleDict({"l0_reverse": nn.GRUCell(4, 4)})})
    with watch(net, out=tmp_path, every=1000, start_step=3):
        for step in range(3):
            x = torch.randn(20, 3, 4)
            x[7, 1, 0] = torch.nan if step == 2 else 0
            if (loss := net(x).sum()).isfinite() or not is_skipped:
                loss.backward()
    nan = open_run(tmp_path).diagnose().first_nonfinite
    assert (nan.site, nan.t, nan.sample) == ("a.l0_reverse", 7, 1)


def test_a_containers_path_does_not_choose_a_child_that_is_named_like_a_layer(run):
    with pytest.raises(ValueError, match="no site 'a'"):
        run.stats("a")


def test_the_event_holds_the_structure(run):
    events = run.events()
    sent = [json.loads(detail)["structure"] for detail in events[events.kind == "sites"].detail]
    (loop,) = [each["model.loop0"] for each in sent if "model.loop0" in each]
    assert (loop["kind"], loop["module"], loop["reverse"]) == ("loop", "model", False)
