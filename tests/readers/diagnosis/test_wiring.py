"""Wiring mistakes, recorded at the defaults by the real hooks and sidecar."""

import json

import pytest
import torch
from torch import nn

from sidecar.hooks import clamp, clip_norm, steer, watch
from sidecar.readers import open_run
from tests.readers.commands import sidecar
from tests.readers.wirings import BYPASSED, EPISODE, LONG, SICK, SOUND, B, T, fused

WIRINGS = {
    **{f"{code}: {name}": make for code in SICK for name, make in SICK[code].items()},
    **SOUND,
    **BYPASSED,
    **EPISODE,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run with a model for each wiring, each with a single health check."""
    out = tmp_path_factory.mktemp("wirings") / "run"
    keeper = nn.GRU(1, 1)
    with watch(keeper, out=out):  # keeps the sidecar alive
        for name, make in WIRINGS.items():
            torch.manual_seed(0)
            model, loss = make()
            with watch(model, out=out, name=name, on_full="block", loops=False):
                is_stateful = name.startswith(("state_not_detached", "stateful", "episode"))
                for _ in range(6 if is_stateful else 1):
                    loss().backward(retain_graph=is_stateful)
    return open_run(out)


@pytest.fixture(scope="module")
def diagnosis(run):
    return run.diagnose()


def alarms(diagnosis, name):
    return [each for each in diagnosis.findings if each.model == name and each.code in SICK]


def site_of(diagnosis, name):
    return [site for site in diagnosis.sites if site.model == name][-1]


@pytest.mark.parametrize(("code", "name"), [(code, name) for code in SICK for name in SICK[code]])
def test_a_mistake_is_named_once_with_a_fix(diagnosis, code, name):
    (finding,) = alarms(diagnosis, f"{code}: {name}")
    assert (finding.level, finding.code) == ("warning", code)
    assert finding.fix and finding.site in finding.evidence["sites"] and finding.step is not None


@pytest.mark.parametrize("name", [*SOUND, *BYPASSED])
def test_a_sound_design_gets_no_alarm(diagnosis, name):
    assert alarms(diagnosis, name) == []


def test_nothing_failed(diagnosis):
    assert "capture_error" not in diagnosis.events
    assert not [each for each in diagnosis.findings if "check failed" in each.text]
    with_no_site = {"teacher forcing", "candidates", "own sentences", "own unbatched sentences"}
    assert {drop.model for drop in diagnosis.drops} <= with_no_site


def test_a_sequence_that_grows_with_no_update_gets_only_a_note(diagnosis):
    (finding,) = alarms(diagnosis, "episode")
    assert (finding.level, finding.code) == ("note", "state_not_detached")


def test_the_evidence_is_that_of_the_model(diagnosis):
    def evidence(name):
        return alarms(diagnosis, name)[0].evidence

    for name, given in [("none", "nothing"), ("detached", "detached"), ("zeros", "zeros")]:
        found = evidence(f"state_not_passed: {name}")
        assert (found["calls"], found["given"], found["sites"]) == (T, given, ["cell"])
    assert evidence("state_not_passed: classifier")["calls"] == T
    assert evidence("axes_swapped: stacked cells")["sites"] == ["lower", "cell"]
    found = evidence("state_not_detached: fused")
    assert (found["first"], found["timesteps"], found["steps"]) == (T, 4 * T, 4)
    found = evidence("padding: final state")
    assert (found["least"], found["lag"], found["most"]) == (LONG - 9, LONG - 7, LONG - 3)
    assert alarms(diagnosis, "reverse_unused: last row")[0].site == "model.l1_reverse"


def test_each_site_shows_its_timesteps_samples_and_sequences(diagnosis):
    expected = {
        "batch_first": (T, B, 1),
        "axes_swapped: lacks batch_first": (B, T, 1),
        "state_not_passed: none": (1, B, T),
        "sentences": (T, B, 5),
    }
    for name, shape in expected.items():
        site = site_of(diagnosis, name)
        assert (site.timesteps, site.samples, site.sequences) == shape


def test_a_symptom_is_not_reported_beside_its_cause(diagnosis):
    others = [
        each.code
        for each in diagnosis.findings
        if each.model in ("padding: final state", "state_not_passed: detached")
    ]
    assert not {"vanishing", "memory", "no_verdict"} & set(others)


@pytest.mark.parametrize("name", BYPASSED)
def test_a_tensor_that_the_state_bypasses_gets_no_verdict(diagnosis, name):
    site = site_of(diagnosis, name)
    assert (site.verdict, site.decay) == ("unknown", None) and "does not carry" in site.reason


@pytest.mark.parametrize("name", ["custom cell", "masked cell", "tagger", "packed"])
def test_a_state_gets_a_verdict_at_the_defaults(diagnosis, name):
    assert site_of(diagnosis, name).verdict == "vanishing"


def test_only_a_custom_cells_sample_has_a_caveat(run):
    naming = run._analysis(None, None, None).naming
    assert naming.sample("packed", "model.l0", 3) == "sample 3"
    assert naming.sample("custom cell", "cell", 3).startswith("sample 3 (its row in that call")


def test_the_terminal_and_the_report_lead_with_the_judgement_and_the_fix(run, tmp_path):
    lines = sidecar("inspect", run.path, "--model", "padding: loop").stdout.splitlines()
    assert lines[0].startswith(f"{run.path}: 1 warning (finished")
    assert lines[1].startswith("Loss: ") and "dies in the padding" in lines[3]
    assert lines[4].split()[0] == "Fix:" and lines[5] == "    states[lengths - 1, range(B)]"
    assert lines[7].split()[4:7] == ["timesteps", "samples", "sequences"]
    bypassed = sidecar("inspect", run.path, "--model", "leak").stdout
    assert "no site has a verdict" in bypassed.splitlines()[0]
    sound = sidecar("inspect", run.path, "--model", "batch_first").stdout
    assert sound.startswith(f"{run.path}: no problem found, but there are too few steps")
    page = run.report(tmp_path / "report.html", model="padding: loop").read_text()
    marks = ['"Loss"', "dies in the padding", "Fix:", "How far back", "</li>", "<h2>Sites"]
    assert sorted(marks, key=page.index) == marks


def test_rules_are_listed_and_an_idle_one_gets_a_note(tmp_path):
    rnn, loss = fused(lambda y, h: y, kind=nn.LSTM)
    model = nn.ModuleDict({"rnn": rnn})
    rules = clamp("model", "h", 1e9), clamp("model", "c", 1e-9), clip_norm("model", "gate.f", 1.0)
    with watch(model, out=tmp_path, on_full="block"), steer(rnn, *rules):
        loss().backward()
    listed = json.loads((tmp_path / "run.json").read_text())["rules"]
    assert [rule["rule"] for rule in listed] == list(map(repr, rules))
    assert (listed[0]["high"], listed[0]["sites"]) == (1e9, ["rnn.l0"])
    notes = [each for each in open_run(tmp_path).diagnose().findings if each.code == "idle_rule"]
    assert [(note.level, note.evidence["rule"], note.evidence["elements"]) for note in notes] == [
        ("note", repr(rules[0]), T * B * rnn.hidden_size),
        ("note", repr(rules[2]), 0),
    ]


def test_an_origin_near_underflow_is_no_explosion(tmp_path):
    rnn = nn.GRU(3, 8)
    weights = torch.ones(T, 1, 1)
    weights[-1] = 1e-30
    with watch(rnn, out=tmp_path, on_full="block"):
        (rnn(torch.randn(T, B, 3))[0] * weights).sum().backward()
    diagnosis = open_run(tmp_path).diagnose()
    assert {finding.level for finding in diagnosis.findings} == {"note"}
    assert "near underflow" in diagnosis.sites[0].reason
