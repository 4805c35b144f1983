"""What each rule does to the gradient of one timestep."""

from types import SimpleNamespace

import pytest
import torch

from sidecar.hooks import clamp, clip_norm, route, rule, surrogate
from sidecar.hooks._steering.steered_call import Action, CallValues, Pending


def apply(made, grad, sample_axis):
    site = SimpleNamespace(name="rnn", target=SimpleNamespace(module=None))
    action = Action(made, site, "h", SimpleNamespace(first=0), CallValues(), Pending(), scale=None)
    action.apply(0, grad, sample_axis)


@pytest.mark.parametrize(
    ("made", "sample_axis", "expected"),
    [
        (clamp("rnn", "h", (-1, 3.5)), 0, [[3.0, 3.5], [0.0, -1.0]]),
        (clip_norm("rnn", "h", 2.5), 0, [[1.5, 2.0], [0.0, -2.5]]),
        (clip_norm("rnn", "h", 2.5), 1, [[2.5, 2.0], [0.0, -1.5]]),
        (clip_norm("rnn", "h", 34**0.5 / 2), None, [[1.5, 2.0], [0.0, -1.5]]),
        (rule("rnn", "h", lambda grad, at: -grad), 0, [[-3.0, -4.0], [0.0, 3.0]]),
    ],
)
def test_each_rule_changes_a_gradient(made, sample_axis, expected):
    grad = torch.tensor([[3.0, 4.0], [0.0, -3.0]])
    apply(made, grad, sample_axis)
    torch.testing.assert_close(grad, torch.tensor(expected))


def test_a_users_function_is_given_a_copy():
    grad, kept = torch.ones(2), []
    apply(rule("rnn", "h", lambda grad, at: kept.append(grad) or grad * 0), grad, None)
    assert kept[0].tolist() == [1, 1] and grad.tolist() == [0, 0]


def test_a_rule_is_shown_as_the_call_that_made_it():
    assert repr(clamp("a,b", "h,c", 1)) == "clamp('a,b', 'h,c')"
    assert repr(clip_norm("a", "h", 1)) == "clip_norm('a', 'h')"
    assert repr(rule("a", "h", print)) == "rule('a', 'h')"
    assert repr(surrogate("a", print)) == "surrogate('a')"
    assert repr(route("a", to=torch.ones(1, requires_grad=True))) == "route('a', 'input')"
