"""The horizon of a module without timesteps, and the note `reads_future`, from real runs."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.hooks import watch
from sidecar.readers import open_run
from sidecar.readers._diagnosis.measures.decay import fit_norms
from sidecar.readers._diagnosis.measures.norms import NormsByLag, memory_of
from tests.hooks import scans


def horizon_of(factor):
    return math.ceil(math.log(0.01) / math.log(factor))


class OverTime(nn.Module):
    """Runs a layer that wants [batch, channels, time]."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(1, 2)).transpose(1, 2)


class Zoo(nn.ModuleDict):
    def forward(self, x):
        return sum(module(x) for module in self.values())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    torch.manual_seed(0)
    cores = {
        "doubling": scans.Doubling(),
        "fourier": scans.Fourier(),
        "quick": scans.Fourier(0.03),
        "log_space": scans.LogSpace(0.5),
        "block": scans.Block(0.9),
        "kernel": scans.Kernel(0.99),
        "circular": scans.Circular(0.97),
        "padded": OverTime(nn.Conv1d(16, 16, 3, padding=1)),
        "normed": OverTime(nn.BatchNorm1d(16)),
    }
    model, out = scans.between_linears(Zoo(cores)), tmp_path_factory.mktemp("influence") / "run"
    with watch(model, out=out, signals="influence", every=2, tensors=True):
        for _ in range(5):
            model(torch.randn(3, 160, 5)).square().mean().backward()
    return open_run(out)


@pytest.mark.parametrize(
    ("name", "factor"),
    [("doubling", 0.8), ("fourier", 0.8), ("quick", 0.03), ("log_space", 0.5), ("block", 0.9)],
)
def test_the_horizon_is_that_of_the_scan(run, name, factor):
    [site] = [each for each in run.diagnose().sites if each.site == f"1.{name}"]
    assert site.decay == pytest.approx(factor, rel=0.01)
    assert (site.horizon, site.horizon_reached) == (horizon_of(factor), True)
    assert (site.signals, site.timesteps, site.samples) == (("influence",), 160, 3)
    assert [point.step for point in site.history] == [0, 2, 4]


def test_a_memory_that_outlasts_the_sequence(run):
    [site] = [each for each in run.diagnose().sites if each.site == "1.kernel"]
    assert (site.verdict, site.horizon, site.horizon_reached) == ("stable", 160, False)


def test_only_what_is_not_causal_reads_the_future(run):
    findings = run.diagnose().findings
    assert {finding.level for finding in findings} == {"note"}
    notes = {each.site: each.evidence for each in findings if each.code == "reads_future"}
    assert notes.keys() == {"1.circular", "1.padded.layer", "1.normed.layer"}
    assert notes["1.padded.layer"]["ahead"] == 1 and notes["1.padded.layer"]["time_dim"] == 2
    assert notes["1.circular"]["share"] == pytest.approx(0.97**81, rel=0.01)


def test_the_report_shows_it(run, tmp_path):
    run.report(tmp_path / "report.html")
    assert "reads the future" in (tmp_path / "report.html").read_text()


DISTANCES = np.arange(300)
NOISE = np.random.default_rng(0).uniform(0.5, 2, 300)


@pytest.mark.parametrize(
    ("curve", "horizon"),
    [
        (0.02**DISTANCES + 5e-6 * NOISE, 2),  # flat from the fourth distance on
        (np.where(DISTANCES, 0, 1) + 5e-6 * NOISE, 1),
        (np.where(DISTANCES < 4, 1, 3e-4 * 0.9**DISTANCES) + 1e-6 * NOISE, 44),
        (np.where(DISTANCES < 4, 1, 2e-5 * 0.98**DISTANCES), 228),  # as low, but no floor
        (np.where(DISTANCES < 7, 1.0, 0), 7),  # a convolution
        (np.where(DISTANCES, 0.8**DISTANCES, 0), 22),  # a scan that begins one timestep late
        (np.where(DISTANCES < 4, 1, 1e-3 * NOISE), 300),  # weak, but well above rounding
    ],
)
def test_a_floor_of_rounding_is_no_memory(curve, horizon):
    back = NormsByLag(curve, curve[None], np.ones(300), cut_short=False)
    fit = fit_norms(memory_of(back), ("influence",), is_bridged=True)
    assert fit.horizon == pytest.approx(horizon, rel=0.1)


def test_a_run_with_no_site_suggests_influence(tmp_path):
    model = scans.between_linears(scans.Fourier())
    with watch(model, out=tmp_path / "run"):
        model(torch.randn(3, 12, 5)).sum().backward()
    [empty] = [f for f in open_run(tmp_path / "run").diagnose().findings if f.code == "empty_run"]
    assert "Looked for: nn.LSTM" in empty.fix and "--signals influence" in empty.fix
