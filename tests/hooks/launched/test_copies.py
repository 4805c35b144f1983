"""Copies and wrappers that a script makes anew at every step are one model."""

import json

import pytest

from sidecar.readers import open_run
from tests.hooks.processes import SCRIPTS, launched

ONE_MODEL = ["Method", "Called", "Parts", "Together", "Gone", "Kept", "Loaded", "Cloned", "Patched"]
TWO_MODELS = ["Built", "Twins", "Ensemble"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("copies")
    done = launched(out, "--every 5 --clamp *rnn:h,c,output=1e-6", SCRIPTS / "copies.py")
    return open_run(out), json.loads(done.stdout), done.stderr


def test_a_rule_acts_on_every_copy(trained):
    _, largest, _ = trained
    assert len(largest) == 16
    assert {name: value for name, value in largest.items() if not 0 < value < 1e-4} == {}


def test_copies_have_one_name_one_step_counter_and_the_same_sites(trained):
    run, _, said = trained
    sites = dict.fromkeys([*ONE_MODEL, *TWO_MODELS, *(f"{m}_2" for m in TWO_MODELS)], "rnn.l0")
    sites |= {"Custom": "rnn", "Solver": "rnn", "Wrapper": "inner.rnn.l0"}
    stats = run.stats().query("step % 5 == 0 and not model.str.startswith('Late')")
    found = stats.groupby(["model", "site"]).step.apply(set).to_dict()
    assert found == {pair: {0, 5, 10} for pair in sites.items()}
    assert set(run.steps().status) == {"stored"} and "not captured" not in said
    assert set(stats.length) == {6}


def test_copies_in_one_backward_pass_are_its_sequences(trained):
    stats = trained[0].stats(model="Together")
    assert stats.groupby("step").sequence.apply(set).to_dict()[10] == {0, 1, 2}


def test_the_updates_are_those_of_the_original(trained):
    steps = trained[0].steps(model="Method")
    assert steps["update"].tolist() == steps.step.tolist()


def test_a_copy_that_proves_long_lived_becomes_a_model_and_says_so(trained):
    run, _, said = trained
    assert set(run.steps(model="Late").step) >= {0, 5, 10, 15, 20}
    assert set(run.steps(model="Late_2").step) == {15}
    assert set(run.stats(model="Late").query("step == 20").sequence) == {0}
    assert "Its first 11 steps were counted as those of 'Late'" in said


def test_nothing_is_kept_of_a_copy_that_has_gone(tmp_path):
    done = launched(tmp_path, "--every 50 --clamp inner.rnn:h=1", SCRIPTS / "copies.py", "many")
    after_20, after_140 = json.loads(done.stdout)["objects"]
    assert after_140 - after_20 < 120
    assert set(open_run(tmp_path).steps().model) == {"Wrapper"}
