"""A wrong argument raises at once and names the fix. A rule is never silently skipped."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, clip_norm, route, rule, steer, surrogate, tap, watch
from tests.hooks.models import Tagger

X = torch.ones(4, 3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: capture(m, sites="lstm"), "no site matches 'lstm'.* rnn.l0, rnn.l1, model, fc"),
        (lambda m: capture(m, sites="rnn.l2"), "no site matches"),
        (lambda m: capture(m, sites=[]), "no site was given"),
        (lambda m: capture(m, sites=[m.rnn]), "expected a name"),
        (lambda m: capture(m, signals="cell"), "unknown signal 'cell'.* gate.i"),
        (lambda m: capture(m, signals="h,gate.r"), "no site here has the signal 'gate.r'.* h, c"),
        (lambda m: capture(m, sites="rnn", signals="output"), "no site here has"),
        (lambda m: capture(m, sites="fc", signals="gates"), "They have: output"),
        (lambda m: capture(m, time_dim={"head": 0}), "time_dim: no site matches 'head'"),
        (lambda m: capture(m, time_dim={"fc": "0"}), "must map sites to axes"),
        (lambda m: capture(m, time_dim={"fc": 0}, batch_dim={"fc": 0}), "are both 0"),
        (lambda m: capture(m, loss_scale=0), "positive and finite"),
        (lambda m: capture(m.parameters()), "expected an nn.Module"),
        (lambda m: capture({"w": X}), "requires_grad_"),
        (lambda m: watch(m), "out.*connect"),
        (lambda m: watch(m, out="unused", every=0), "every must be 1 or more"),
        (lambda m: watch(m, out="unused", every=2.5), "whole number"),
        (lambda m: watch(m, out="unused", on_full="wait"), "'drop' or 'block'"),
        (lambda m: watch(m, out="unused", sites="lstm"), "no site matches"),
        (lambda m: steer(m), "one or more rules"),
        (lambda m: steer(m, clamp("lstm", "c", 1)), r"clamp\('lstm', 'c'\): no site matches"),
        (lambda m: steer(m, clamp("rnn", "gate.z", 1)), "no site here has the signal"),
        (lambda m: steer(m, surrogate("rnn", print)), "is a built-in"),
        (lambda m: clamp("rnn", "param.weight_hh", 1), "cannot act on"),
        (lambda m: clamp("rnn", "c", -1), "0 or more"),
        (lambda m: clamp("rnn", "c", (1, 0)), "low <= high"),
        (lambda m: clamp("rnn", "c", float("nan")), "NaN"),
        (lambda m: clip_norm("rnn", "c", "1"), "must be a number"),
        (lambda m: rule("rnn", "c", 1.0), "expected a function"),
        (lambda m: route("fc", to=X), "requires a gradient"),
        (lambda m: tap("z", X), "a tensor and a name"),
    ],
)
def test_a_wrong_argument(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forward = nn.LSTM.forward
    with pytest.raises((ValueError, TypeError), match=message):
        call(Tagger())
    assert nn.LSTM.forward is forward and not list(tmp_path.iterdir())


def test_a_missing_key_says_what_there_is():
    model = Tagger()
    early = model(X).sum()
    with capture(model) as grads:
        with pytest.raises(KeyError, match="no backward pass"):
            grads["rnn.l0", "h"]
        early.backward()
        with pytest.raises(KeyError, match="forward pass must run inside"):
            grads["rnn.l0", "h"]
        model(X).sum().backward()
    for key, message in [
        (("rnn", "h"), "There are: rnn.l0, rnn.l1"),
        (("rnn.l0", "gate.i"), "It has: h, c"),
        (("rnn.l0", "h", 1), r"It has: \[0\]"),
        ("rnn.l0", "a site and a signal"),
    ]:
        with pytest.raises(KeyError, match=message):
            grads[key]


@pytest.mark.parametrize("kind", ["lstm", "cell", "custom"])
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda g, at: g[0], ValueError),
        (lambda g, at: None, TypeError),
        (lambda g, at: g[9], IndexError),
    ],
)
def test_a_failing_rule_raises_with_the_site_and_timestep(kind, function, error):
    model = Tagger(kind)
    with steer(model, rule(model.site, model.signal, function)), pytest.raises(error) as raised:
        model(X).sum().backward()
    assert f"site '{model.site}', signal '{model.signal}', t=3" in str(
        raised.getrepr(style="native")
    )


@pytest.mark.parametrize(
    ("sites", "signal", "message"),
    [
        ("f*", "output", "matches no site.* exact path.* rnn, rnn.inner, fc"),
        ("rnn", "output.1", "met no gradient.* output, input.0, input.1"),
        ("rnn", "input.0", "only if it requires one"),
    ],
)
def test_a_rule_that_turns_out_to_match_nothing_raises(sites, signal, message):
    model = Tagger("custom")
    with steer(model, clamp(sites, signal, 1)), pytest.raises(ValueError, match=message):
        model(X).sum().backward()


def test_a_rule_opened_after_the_forward_pass_raises():
    model = Tagger()
    loss = model(X).sum()
    with (
        steer(model, clamp("rnn", "c", 1)),
        pytest.raises(RuntimeError, match="before the forward"),
    ):
        loss.backward()


def test_a_rule_on_a_site_that_is_never_used_warns_at_the_end():
    model = Tagger()
    with pytest.warns(match="never acted"), steer(model, clamp("rnn", "c", 1)):
        model.fc(torch.ones(4)).sum().backward()


def test_a_rule_on_an_input_that_the_module_overwrites_raises():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    with steer(model, clamp("1", "input", 1)), pytest.raises(RuntimeError, match="in place"):
        model(X)


def test_a_rule_raises_on_a_site_that_has_none_of_its_signals():
    with pytest.raises(ValueError, match="site 'fc' has none of these signals"):
        steer(Tagger(), clamp("rnn,fc", "c", 1))


def test_a_rule_raises_on_a_site_that_runs_only_during_backward():
    class HandMadeCheckpoint(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: model(x))

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                model(X).backward(grad)

    model = Tagger()
    with steer(model, clamp("rnn", "c", 1)), pytest.raises(RuntimeError, match="only during"):
        HandMadeCheckpoint.apply(X.clone().requires_grad_()).sum().backward()
