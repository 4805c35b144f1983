"""The rules of the health findings, on checks with chosen values, and their fixes as printed."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.protocol.record import HEALTH_BY_LAG, HEALTH_OF_SITE, Block
from sidecar.readers import open_run
from sidecar.store.entries import Item, MetricsRow
from tests.readers.synthetic import Builder, Signal, decaying

LAGS = np.arange(40)


@dataclass
class Measure:
    site: str
    name: str
    values: object
    samples: int


class Checked(Builder):
    def _block(self, measure, payload):
        if isinstance(measure, Signal):
            return super()._block(measure, payload)
        kind = HEALTH_BY_LAG if np.ndim(measure.values) else HEALTH_OF_SITE
        values, offset = np.atleast_1d(measure.values), len(payload)
        payload += np.stack(
            (np.full(len(values), measure.samples), values), 1, dtype="<f8"
        ).tobytes()
        rows = len(values)
        return Block(measure.site, measure.name, 0, rows, 0, rows, offset, None, kind.kind)


def at(lag, strength, lags=40, elsewhere=0.0):
    return np.where(np.arange(lags) == lag, strength, elsewhere)


def diagnose(path, checks=10, batch=32, ranks=1, sites=("rnn.l0",), first=None, loss=None, **given):
    """An LSTM's run. `given` are its measures, and `first` those that differ at the first check."""
    usual = {"reach": 0.5**LAGS, "dependence": at(0, 0), "window": 40, "length": 40, "gates": 4}
    usual |= {"saturated": 0.1, "input_size": 1.0}
    with Checked(path, ranks) as run:
        for step in range(0, 10 * checks, 10):
            measures = usual | given | (first if first and not step else {})
            for rank in range(ranks):
                rows = [Signal(site, "h", decaying(0.5, 3)) for site in sites]
                for site in sites:
                    rows += [Measure(site, *m, batch) for m in measures.items() if m[1] is not None]
                run.record(step, *rows, rank=rank)
                value = 1.0 if loss is None else loss(step)
                run.items.append(Item(MetricsRow(0, rank, "Net", step, 0.0, step, 0, value, 1.0)))
    findings = open_run(path).diagnose().findings
    json.dumps([finding.evidence for finding in findings], allow_nan=False)
    return findings


def alarms(findings):
    return [finding.code for finding in findings if finding.level != "note"]


def falling(step):
    return 0.97**step


def settled(step):
    return 0.3 if step else 1.0


FAR, FREE, BOTH = at(30, 0.8), {"saturated": 0.0}, ("rnn.l0", "rnn.l0_reverse")
RULES = {
    "a gradient that only fades": ({}, None),
    "a dependence in reach": ({"dependence": at(10, 0.8)}, None),
    "a dependence out of reach": ({"dependence": FAR}, "vanishing"),
    "out of float16's range": (
        {"dependence": FAR, "float16": 1, "reach": 0.5**LAGS * (LAGS < 20)},
        "underflow",
    ),
    "within float16's range": ({"dependence": FAR, "float16": 1}, "vanishing"),
    "too weak a dependence": ({"dependence": at(30, 0.08)}, None),
    "inputs alike at every lag": ({"dependence": at(30, 0.4, elsewhere=0.34)}, None),
    "one odd check": ({"first": {"dependence": at(30, 1.0)}, "checks": 5}, None),
    "a loss that still falls": ({"dependence": FAR, "loss": falling}, None),
    "a loss that has settled": ({"dependence": FAR, "loss": settled}, "vanishing"),
    "attention": ({"dependence": FAR, "arriving": 1.0**LAGS, "arriving.likeness": 1.0**LAGS}, None),
    "a loss at every timestep": (
        {"dependence": FAR, "arriving": 1.0**LAGS, "arriving.likeness": at(0, 1.0)},
        "vanishing",
    ),
    "the other direction's end": ({"dependence": FAR, "sites": BOTH}, None),
    "its end, with another loss": (
        {"dependence": FAR, "sites": BOTH, "arriving": 1.0**LAGS, "arriving.likeness": at(0, 1.0)},
        "vanishing",
    ),
    "a lag that varies": ({"dependence.tail": at(24, 0.5, 25)}, "vanishing"),
    "before the window": ({"dependence": at(50, 0.8, 80)}, "truncated"),
    "new batches": ({"dependence": at(30, 0.25), "repeated": 0.0}, "vanishing"),
    "the same batch": ({"dependence": at(30, 0.25), "repeated": 1.0}, None),
    "one rank's small batches": ({"dependence": at(30, 0.2), "batch": 8}, None),
    "four ranks' small batches": ({"dependence": at(30, 0.2), "batch": 8, "ranks": 4}, "vanishing"),
    "growth": ({"reach": 1.5**LAGS, "loss": falling}, "exploding"),
    "mild growth that learns": ({"reach": 1.15**LAGS, "loss": falling}, None),
    "mild growth that stalls": ({"reach": 1.15**LAGS}, "exploding"),
    "growth that training tamed": ({"first": {"reach": 1.5**LAGS}}, None),
    "growth that saturated": ({"first": {"reach": 1.5**LAGS}, "saturated": 0.9}, "exploding"),
    "stuck from the start": ({"saturated": 0.9, "dependence": FAR}, "saturated"),
    "half stuck": ({"saturated": 0.6}, None),
    "half stuck, and not reached": ({"saturated": 0.6, "dependence": FAR}, "saturated"),
    "stuck by training": ({"saturated": 0.85, "first": FREE}, "learning_rate"),
    "a crisp rule": ({"saturated": 0.85, "first": FREE, "loss": settled}, None),
    "all stuck": ({"saturated": 0.99, "first": FREE, "loss": settled}, "learning_rate"),
    "sparse ReLUs": ({"dead": 0.7}, None),
    "dead ReLUs": ({"dead": 0.95}, "dead"),
}


@pytest.mark.parametrize("name", RULES)
def test_rules(name, tmp_path):
    options, code = RULES[name]
    assert alarms(diagnose(tmp_path, **options)) == ([code] if code else [])


def test_one_finding_speaks_for_a_stack_and_gives_its_evidence(tmp_path):
    finding, *notes = diagnose(tmp_path, sites=("rnn.l0", "rnn.l1"), dependence=FAR)
    assert (finding.model, finding.site, finding.step) == ("Net", "rnn.l0", 90)
    assert "the input 30 timesteps back, where only 9e-10 of its gradient arrives" in finding.text
    evidence = finding.evidence
    assert (evidence["lag"], evidence["sites"]) == (30, ["rnn.l0", "rnn.l1"])
    assert evidence["z"] == pytest.approx(10 * 0.8 / (2 * 10 / (32 * 29)) ** 0.5)
    assert {note.level for note in notes} == {"note"} and notes[0].code == "memory"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"checks": 1}, "1 health check, and `vanishing`, `truncated` and `learning_rate` need"),
        ({"checks": 2, "batch": 4}, "2 health checks on batches of 4, too few to test"),
        ({"checks": 5}, "5 health checks, so `vanishing` and `truncated` are found only if"),
        ({"repeated": 1.0}, "its batches repeat"),
        ({"skipped.function": 1, "reach": None}, "such as an autograd.Function, is in the way"),
        ({"skipped.failed": 1}, "a health check failed"),
    ],
)
def test_what_could_not_be_tested_is_said(options, words, tmp_path):
    (note,) = [finding for finding in diagnose(tmp_path, **options) if finding.code == "untested"]
    assert note.level == "note" and words in note.text


def apply(finding, model, **names):
    names |= {"model": model, "nn": nn}
    exec(*re.findall("`(.*?)`", finding.fix), names)
    return names


def holding(path, module):
    if not path:
        return module
    name, _, rest = path.partition(".")
    return nn.ModuleDict({name: holding(rest, module)})


@pytest.mark.parametrize(
    ("path", "layers", "make"),
    [
        ("rnn", [".l0"], lambda: nn.LSTM(2, 64)),
        ("", [".l0"], lambda: nn.GRU(2, 64)),
        ("blocks.0", [".l0", ".l0_reverse"], lambda: nn.GRU(2, 64, bidirectional=True)),
        ("a.rnn", [".l0", ".l1"], lambda: nn.LSTM(2, 64, 2)),
        ("cell", [""], lambda: nn.LSTMCell(2, 64)),
    ],
)
def test_the_code_of_a_fix_runs_on_each_kind_of_module(path, layers, make, tmp_path):
    module = make()
    model, gates = holding(path, module), 3 if isinstance(module, nn.GRU) else 4
    options = {"sites": [(path or "model") + layer for layer in layers], "gates": gates}
    apply(diagnose(tmp_path / "a", 3, dependence=at(20, 0.8), **options)[0], model)
    apply(diagnose(tmp_path / "b", checks=1, reach=2.0**LAGS, **options)[0], model)
    for name, weight in module.named_parameters():
        if name.startswith("bias_ih"):  # the gate that keeps the state is the second in both kinds
            memories = weight.chunk(gates)[1].exp()
            assert memories.min() >= 1 and 30 < memories.max() <= 40
        if name.startswith("weight_hh"):
            assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(0.9, 1e-4)


def test_the_fix_for_saturation_depends_on_the_size_of_the_inputs(tmp_path):
    model = holding("rnn", nn.LSTM(2, 4))
    x = torch.stack((1000 + 100 * torch.randn(9, 5), torch.ones(9, 5)), 2)
    x = apply(diagnose(tmp_path / "a", 1, saturated=1, input_size=700)[0], model, x=x)["x"]
    assert x.std((0, 1)).tolist() == pytest.approx([1, 0])
    nn.init.constant_(model.rnn.bias_hh_l0, 50)
    apply(diagnose(tmp_path / "b", 1, saturated=1)[0], model)
    assert model.rnn.bias_hh_l0.abs().max() < 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dependence": at(50, 0.8, 80)}, "at least 100 timesteps"),
        ({"dependence": FAR, "gates": 1}, "make it an nn.LSTM"),
        ({"dependence": FAR, "biases": 0}, "bias=True"),
        ({"dependence": FAR, "gates": None}, "Give it a gate that keeps the old state"),
        ({"dead": 1, "first": {"dead": 0.1}}, "lower learning rate"),
        ({"reach": 2.0**LAGS, "first": {"reach": 0.5**LAGS}}, "lower learning rate"),
    ],
)
def test_a_fix_fits_the_cause_and_the_module(options, words, tmp_path):
    assert words in diagnose(tmp_path, 3, **options)[0].fix


def varying(path, measures, loss=lambda step: 1.0, sites=("rnn.l0",)):
    """400 steps with a check at every tenth. `measures` and `loss` are functions of the step."""
    usual = {"reach": 0.5**LAGS, "window": 40, "length": 40, "gates": 4, "saturated": 0.1}
    with Checked(path) as run:
        for step in range(400):
            run.metrics(step, loss(step) + 0.01 * (step % 3))
            if step % 10 == 0:
                rows = [Signal(site, "h", decaying(0.5, 40)) for site in sites]
                for site in sites:
                    rows += [Measure(site, *m, 32) for m in (usual | measures(step, site)).items()]
                run.record(step, *rows)
    return open_run(path).diagnose().findings


@pytest.mark.parametrize(
    ("jump", "words", "step"),
    [(1, "at step 253.", 253), (0, "between step 260 and step 270.", 260)],
)
def test_a_learning_rate_finding_says_when_it_began(tmp_path, jump, words, step):
    def measures(step, site):  # one odd check long before does not count
        return {"saturated": 0.99 if step >= 270 or step == 100 else 0.1}

    finding, *_ = varying(tmp_path, measures, lambda step: 1.0 + jump * (step > 253))
    assert (finding.code, finding.step) == ("learning_rate", step) and words in finding.text


def test_a_model_gets_one_window_from_its_longest_horizon_at_each_check(tmp_path):
    def measures(step, site):  # horizons of 7 and 4, and at one check 13
        decay = {"a": 0.5, "b": 0.7 if step == 350 else 0.3}[site]
        return {"reach": decay**LAGS}

    findings = varying(tmp_path, measures, sites=("a", "b"))
    (note,) = [finding for finding in findings if finding.code == "window"]
    assert note.text.startswith("A window of 14 to 26 timesteps would suit the model, which has 40")


def test_the_module_that_needs_the_longest_window_speaks_for_the_model(tmp_path):
    def measures(step, site):
        return {"dependence": at({"a": 50, "b": 70}[site], 0.8, 80)}

    (finding,) = [each for each in varying(tmp_path, measures, sites=("a", "b")) if each.fix]
    assert "at least 140 timesteps" in finding.fix and finding.evidence["sites"] == ["a", "b"]
