"""Each loop's gradients, and rules on them, against `register_hook` in the loop."""

import pytest
import torch

from sidecar.hooks import capture, clamp, steer
from tests.hooks.loop_models import (
    NOT_RECURRENT,
    RECURRENT,
    WATCHERS,
    Plain,
    build,
    keep,
    oracle,
    zeros,
)


def loop_keys(grads):
    return {key for key in grads if key[1].startswith("state.")}


def assert_equal(ours, theirs):
    assert all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", RECURRENT)
def test_every_state_is_found_and_exact(name):
    model, step = build(RECURRENT[name])
    plain = step()
    with oracle() as expected:
        step()
    with capture(model) as grads:
        for _ in range(2):  # the step that finds the loop, and one that knows it
            assert_equal(step(), plain)
            assert loop_keys(grads) == set(expected)
            for key, rows in expected.items():
                torch.testing.assert_close(grads[key], torch.stack(rows), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", RECURRENT)
def test_every_state_has_its_values(name):
    (model, step), expected = build(RECURRENT[name]), {}

    def note(site, signal, tensor):
        expected.setdefault((site, f"value.{signal}"), []).append(tensor.detach().clone())

    WATCHERS.append(note)
    step()
    WATCHERS.pop()
    with capture(model, signals="value.state.*") as grads:
        for _ in range(2):
            step()
            assert set(grads) == set(expected)
            for key, rows in expected.items():
                assert torch.equal(grads[key], torch.stack(rows)), key


@pytest.mark.parametrize("name", RECURRENT)
def test_a_clamp_equals_a_hook_from_the_first_step(name):
    model, step = build(RECURRENT[name])
    plain = step()
    with oracle(lambda grad: grad.clamp(-0.02, 0.02)):
        expected = step()
    assert not torch.equal(expected[0], plain[0])
    with steer(model, clamp("*", "state.*", 0.02)):
        for _ in range(2):
            torch.testing.assert_close(step(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", NOT_RECURRENT)
def test_other_loops_are_no_sites(name):
    model, step = build(NOT_RECURRENT[name])
    plain = step()
    with capture(model) as grads:
        assert_equal(step(), plain)
        assert not grads.keys()


class Detaching(Plain):
    def forward(self, x):
        h, states = zeros(x), []
        for t, row in enumerate(x):
            if t % 10 == 0:
                h = h.detach()
            h = keep("h", self.cell(h, row))
            states.append(h)
        return torch.stack(states)


def test_detaching_the_state_ends_a_sequence():
    model, step = build(Detaching)
    with oracle() as expected:
        step()
    windows = torch.stack(expected["model.loop0", "state.h"]).split(10)
    with capture(model) as grads:
        for _ in range(2):
            step()
            assert grads.sequences("model.loop0") == len(windows) == 3
            for number, window in enumerate(windows):
                assert torch.equal(grads["model.loop0", "state.h", number], window)
