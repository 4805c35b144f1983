"""Real training loops: what is captured is right, and the training is as it would have been."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, clip_norm, rule, steer
from sidecar.hooks._graph.node_hooks import receivers_of
from tests.hooks.models import KINDS, Tagger
from tests.hooks.oracle import Net, close

X = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0))


def gradients(model):
    grads = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return grads


def same_capture(actual, expected, tolerance=1e-6):
    assert set(actual) == set(expected) and actual.keys()
    for key in expected:
        close(actual[key], expected[key], tolerance, str(key))


def in_segments(model, x, size, reentrant, nested=False):
    def segment(*args):
        if reentrant is None:
            return model.segment(*args)
        inner = (lambda *a: checkpoint(model.segment, *a, use_reentrant=reentrant)) if nested else 0
        return checkpoint(inner or model.segment, *args, use_reentrant=reentrant)

    torch.manual_seed(3)
    state, outputs = model.start(x), []
    for part in x.split(size):
        output, *state = segment(part, *state)
        outputs.append(output)
    return model.fc(torch.cat(outputs)).square().sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("size", "nested"), [(1, False), (2, False), (2, True), (6, False)])
def test_checkpointing_gives_the_same_timesteps_and_values(kind, reentrant, size, nested):
    model, x = Tagger(kind), X.clone().requires_grad_()
    with capture(model, signals="state,inputs,gates,params") as expected:
        in_segments(model, x, size, None).backward()
    gradients(model)
    in_segments(model, x, size, reentrant, nested).backward()
    plain = gradients(model)
    with capture(model, signals="state,inputs,gates,params") as actual:
        in_segments(model, x, size, reentrant, nested).backward()
    same_capture(actual, expected, 1e-5)
    assert all(map(torch.equal, gradients(model), plain))


@pytest.mark.parametrize("kind", ["lstm", "cell"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_reach_under_checkpointing(kind, reentrant, nested):
    model, x = Tagger(kind), X.clone().requires_grad_()
    with capture(model, signals="reach") as expected:
        in_segments(model, x, 2, None).backward()
    with capture(model, signals="reach") as actual:
        in_segments(model, x, 2, reentrant, nested).backward()
    same_capture(actual, expected, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_reach_through_a_checkpointed_custom_cell_is_named(reentrant):
    model, x = Tagger("custom"), X.clone().requires_grad_()
    with pytest.warns(match="reach: it runs under a checkpoint"):  # noqa: SIM117
        with capture(model, signals="state,reach") as grads:
            in_segments(model, x, 2, reentrant).backward()
    assert grads.keys() == [("rnn", "output")]


def test_a_readout_inside_a_reentrant_checkpoint_is_no_site():
    net, x = Net(cell=nn.GRUCell(2, 3), fc=nn.Linear(3, 1)), X.clone().requires_grad_()

    def two_chains(x):
        a = b = None
        total = 0
        for x_t in x:
            a, b = net.cell(x_t, a), net.cell(-x_t, b)
            total = total + net.fc(a * b)
        return total

    with capture(net) as grads:
        checkpoint(two_chains, x, use_reentrant=True).sum().backward()
    assert grads.keys() == [("cell", "h")] and grads.sequences("cell") == 2
    assert len(grads["cell", "h", 1]) == 6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_rules_under_checkpointing(kind, reentrant):
    model, x = Tagger(kind), X.clone().requires_grad_()
    rules = [rule("rnn", s, lambda g, at: g / (1 + at.t)) for s in (model.signal, "inputs")]
    with steer(model, *rules):
        in_segments(model, x, 2, None).backward()
        expected = gradients(model)
        in_segments(model, x, 2, reentrant).backward()
    for ours, theirs in zip(gradients(model), expected, strict=True):
        close(ours, theirs, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_recomputed_after_the_handle_has_closed(kind):
    model, x = Tagger(kind), X.clone().requires_grad_()
    in_segments(model, x, 2, None).backward()
    expected = gradients(model)
    with steer(model, clamp("rnn", "state", 1e-9)):
        loss = in_segments(model, x, 2, False)
    loss.backward()
    for ours, theirs in zip(gradients(model), expected, strict=True):
        close(ours, theirs, 1e-5)


def loss_of(model):
    torch.manual_seed(3)
    return model(X).float().square().mean()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["scaler", "divided", "number", "callable"])
def test_the_loss_scale_is_divided_out(kind, how):
    model, scaler = Tagger(kind), torch.amp.GradScaler("cpu", init_scale=1024.0)
    bounds = clamp("rnn", "state", 1e-3), clip_norm("rnn", "inputs", 1e-3)
    with steer(model, *bounds), capture(model, signals="all") as expected:
        loss_of(model).backward()
    given = {"loss_scale": {"number": 1024, "callable": lambda: torch.tensor(1024)}.get(how)}
    with steer(model, *bounds, **given), capture(model, signals="all", **given) as actual:
        loss = loss_of(model)
        scaled = {"scaler": scaler.scale(loss), "divided": scaler.scale(2 * loss) / 2}
        scaled.get(how, loss * 1024).backward()
    same_capture(actual, expected)
    assert actual[model.site.replace("l0", "l1"), model.signal].abs().max() == torch.tensor(1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "make", [clamp, clip_norm, lambda s, g, _: rule(s, g, lambda x, at: x.sign())]
)
def test_an_overflow_still_reaches_the_scaler(kind, make):
    model, scaler = Tagger(kind), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.rnn.parameters(), 0.1)
    with steer(model, make("rnn", "state", 1e-6)):
        scaler.scale(1e6 * loss_of(model)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**126


def test_a_scaled_bound_need_not_fit_float16():
    net, scaler = Net(fc=nn.Linear(1, 1).half()), torch.amp.GradScaler("cpu")
    with steer(net, clamp("fc", "output", 1.0)):
        scaler.scale(net.fc(torch.ones(1).half()).float().sum() / 4).backward()
    assert net.fc.bias.grad.item() == 65536 / 4


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind):
    model = Tagger(kind).eval()

    def run(enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = loss_of(model)
        loss.backward()
        return gradients(model)

    try:
        plain = run(True)
    except RuntimeError:
        pytest.skip("this processor cannot run nn.LSTM in bfloat16")
    with capture(model, signals="all") as actual:
        assert all(map(torch.equal, run(True), plain))
    with capture(model, signals="all") as expected:
        run(False)
    same_capture(actual, expected, 0.1)
    with steer(model, clamp("rnn", "state", 1e-3)):
        for ours, theirs in zip(run(True), run(False), strict=True):
            close(ours, theirs, 0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_backward_over_a_retained_graph_stands_alone(kind):
    model = Tagger(kind)
    with capture(model, signals="all") as grads:
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        first = {key: grads[key] for key in grads}
        torch.autograd.grad(2 * loss, list(model.parameters()))
    for key, values in first.items():
        close(grads[key], 2 * values, 1e-6)


def test_second_order_gradients_in_a_fused_module_are_named_and_not_guessed():
    model, x = Tagger("gru"), X.clone().requires_grad_()
    with pytest.warns(match="create_graph"), capture(model) as grads:
        y = model(x).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        first = grads["rnn.l0", "h"]
        y.backward(retain_graph=True)
        close(grads["rnn.l0", "h"], first, 1e-6)
        (y + slope.square().sum()).backward()
    with pytest.raises(KeyError, match="second-order"):
        grads["rnn.l0", "h"]


def test_an_implicit_layer_is_not_taken_for_a_checkpoint():
    net, x = Net(cell=nn.RNNCell(2, 4)), X[0]
    with capture(net) as grads:
        with torch.no_grad():
            z = net.cell(x, net.cell(x))
        z = net.cell(x, z.requires_grad_())

        def solve(grad):
            with torch.enable_grad():
                point = z.detach().requires_grad_()
                again = net.cell(x, point)
            return grad + torch.autograd.grad(again, point, grad)[0]

        solved = z.clone()
        solved.register_hook(solve)
        z.retain_grad()
        solved.sum().backward()
    close(grads["cell", "h"], z.grad[None])


def test_a_backward_that_raises_leaves_nothing_behind():
    model = Tagger("cell")
    with capture(model) as expected:
        loss_of(model).backward()
    with capture(model) as grads:
        x = X.clone().requires_grad_()
        x.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        assert not grads.keys()
        with pytest.raises(RuntimeError):
            model(X[..., :1])
        loss_of(model).backward()
    same_capture(grads, expected)


def test_frozen_layers_and_none_gradients_are_skipped():
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    net = Net(frozen=nn.GRU(2, 2).requires_grad_(False), cut=nn.GRU(2, 2), rnn=nn.GRU(2, 2, 2))
    for name, parameter in net.rnn.named_parameters():
        parameter.requires_grad_("l1" in name)
    with capture(net) as grads:
        (net.rnn(net.frozen(X)[0])[0] + Blocks.apply(net.cut(X)[0])).sum().backward()
    assert grads.keys() == [("rnn.l1", "h")]


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_of_ours_is_saved_or_copied(kind):
    model = Tagger(kind)
    before, forward = set(vars(model.rnn)), type(model.rnn).forward
    with capture(model) as grads, steer(model, clamp("rnn", "state", 0)):
        loss_of(model).backward()
        twin, saved, weights = copy.deepcopy(model), pickle.dumps(model), io.BytesIO()
        torch.save(model.state_dict(), weights)
        loss_of(twin).backward()
        assert not grads[model.site, model.signal].any()
    assert b"sidecar" not in saved and b"sidecar" not in weights.getvalue()
    assert all(parameter.grad.any() for parameter in twin.parameters())
    assert set(vars(model.rnn)) == before and type(model.rnn).forward is forward
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("steered", [False, True])
def test_a_graph_dies_with_its_loss(kind, backward, steered):
    class Witness:
        pass

    model, x, witness = Tagger(kind), X.clone().requires_grad_() + 0, Witness()
    x.grad_fn.metadata["witness"], alive = witness, weakref.ref(witness)
    steering = steer(model, rule("rnn", "all", lambda g, at: g)) if steered else nullcontext()
    gc.disable()
    try:
        with steering, capture(model, signals="all,reach"):
            loss = model(x).sum()
            if backward:
                loss.backward(retain_graph=True)
            del loss, x, witness
            assert alive() is None
    finally:
        gc.enable()


def test_a_pass_that_is_no_step_keeps_no_graph():
    class Witness:
        pass

    model, witness = Tagger("custom"), Witness()
    loss, alive = torch.ones(1, requires_grad=True).sum(), weakref.ref(witness)
    loss.grad_fn.metadata["witness"] = witness
    gc.disable()
    try:
        with capture(model, signals="all"):
            loss.backward()
            del loss, witness
            assert alive() is None
    finally:
        gc.enable()


def test_computed_weights_are_kept_once_for_a_whole_loop():
    cell, h = nn.GRUCell(2, 3), None
    dropped = nn.functional.dropout(cell.weight_hh, 0.5)
    del cell.weight_hh
    cell.weight_hh = dropped
    with capture(cell, signals="gates"):
        kept = [receivers_of((h := cell(x, h)).grad_fn)[0][0].weights for x in X]
    assert len(set(kept)) == 1


@pytest.mark.parametrize("how", ["leaf", "returned"])
def test_a_backward_pass_in_two_stages_under_a_scaler(how):
    model, scaler = Tagger("gru"), torch.amp.GradScaler("cpu")
    with capture(model) as expected:
        model(X).sum().backward()
    with capture(model) as actual:
        output = model(X)
        loss = scaler.scale((cut := output.detach().requires_grad_()).sum())
        if how == "leaf":
            loss.backward()
        output.backward(cut.grad if how == "leaf" else torch.autograd.grad(loss, cut))
    same_capture(actual, expected)


def test_an_unscaled_pass_beside_a_scaled_one_stays_unscaled():
    model, scaler = Tagger("gru"), torch.amp.GradScaler("cpu")
    with capture(model) as expected:
        model(X).sum().backward()
    with capture(model) as actual:
        scaler.scale(model(X).sum()).backward()
        (output := model(X)).backward(torch.ones_like(output))
        same_capture(actual, expected)
        scaler.scale((cut := output.detach().requires_grad_()).sum()).backward()
        with pytest.warns(match="pass loss_scale="):
            (model(X) * cut.grad).sum().backward()


def test_reach_does_not_run_a_checkpoint_that_stands_between_the_calls():
    net, h = Net(cell=nn.GRUCell(2, 3)), torch.zeros(3, 3)
    with capture(net, signals="all") as grads, pytest.warns(match="under a checkpoint"):
        for x in X:
            h = checkpoint(torch.sin, net.cell(x, h), use_reentrant=False)
        h.sum().backward()
    assert ("cell", "h") in grads and ("cell", "reach.h") not in grads
