"""`watch` and `steer` follow one module, and say so when its copies train in its place."""

import copy

import pytest
import torch

from sidecar.hooks import clamp, steer, watch
from sidecar.readers import open_run
from tests.hooks.scripts.copies import Learner, Looping, clone, patched

RULE = clamp("rnn", "state", 1e-6)
COPIED = "a copy of it is trained"


def largest(model):
    return max(each.grad.abs().max().item() for each in model.rnn.parameters())


@pytest.mark.parametrize("kind", [Learner, Looping])
def test_steer_stops_a_script_that_trains_only_deep_copies(kind):
    net, done = kind(), []
    with (
        pytest.warns(RuntimeWarning, match=COPIED),
        pytest.raises(RuntimeError, match=f"site 'rnn.*{COPIED}.*sidecar run"),
        steer(net, RULE),
    ):
        for task in range(10):
            copy.deepcopy(net).loss().backward()
            done.append(task)
    assert done == [0, 1]


@pytest.mark.parametrize("make", [clone, patched])
@pytest.mark.parametrize("kind", [Learner, Looping])
def test_steer_stops_at_a_functional_copy_even_if_the_model_trains_too(kind, make):
    net = kind()
    with steer(net, RULE):
        net().backward()
        with torch.no_grad():
            make(net)()
        with pytest.raises(RuntimeError, match=COPIED):
            (net() + make(net)()).backward()


def test_a_copy_that_takes_over_from_the_model_is_named_and_keeps_no_hook():
    net = Learner()
    with pytest.warns(RuntimeWarning, match=COPIED), steer(net, RULE):
        net().backward()
        best = copy.deepcopy(net)
        for _ in range(10):
            best().backward()
    assert not any(each._backward_hooks for each in best.parameters())


def test_copies_with_a_handle_of_their_own_and_copies_that_never_train_are_fine():
    net = Learner()
    with steer(net, RULE):
        for _ in range(5):
            fast, target = copy.deepcopy(net), copy.deepcopy(net)
            with torch.no_grad():
                wanted = target()
            with steer(fast, RULE):
                (fast() - wanted / 2).backward()
            assert 0 < largest(fast) < 1e-4


@pytest.mark.parametrize("kind", [Learner, Looping])
def test_watch_names_copies_as_the_reason(tmp_path, kind):
    cloned, copied = kind(), kind()
    with (
        pytest.warns(RuntimeWarning, match=f"is not captured: {COPIED}") as caught,
        watch(cloned, out=tmp_path, every=1, name="cloned", loops=False),
        watch(copied, out=tmp_path, every=1, name="copied", loops=False),
    ):
        for _ in range(3):
            clone(cloned)().backward()
            copy.deepcopy(copied)().backward()
    assert ["site 'rnn'" in str(each.message) for each in caught].count(True) == 2
    run = open_run(tmp_path)
    assert [reason.startswith(COPIED) for reason in run.steps().reason] == [True] * 3
    assert (run.events().kind == "not_captured").sum() == len(caught)
