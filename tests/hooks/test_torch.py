"""Each private torch API that the hooks rely on. A failure here names what torch has changed."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks._base import private as _torch


@pytest.fixture
def x():
    return torch.ones(2, 3, requires_grad=True)


def test_nodes_are_numbered_in_order_and_describe_their_gradients(x):
    before, y = _torch.clock(), x.sin()
    assert _torch.number(y.grad_fn) == before == _torch.clock() - 1
    assert _torch.number(y.grad_fn.next_functions[0][0]) == _torch.LEAF
    (like,) = _torch.expected(y.grad_fn)
    assert (tuple(like.shape), like.dtype) == ((2, 3), torch.float32)
    assert torch.equal(y.grad_fn(torch.ones(2, 3)), x.cos())


def test_the_engine_is_entered_by_one_name(x, monkeypatch):
    calls, engine, inside = [], getattr(*_torch.ENGINE), []
    monkeypatch.setattr(*_torch.ENGINE, lambda *a, **k: calls.append((a, k)) or engine(*a, **k))
    x.register_hook(lambda grad: inside.append(_torch.in_backward()))
    x.sum().backward(retain_graph=True)
    torch.autograd.grad(x.sum(), x, create_graph=True)
    found = [(a[2], a[3], len(a[4]), k["accumulate_grad"]) for a, k in calls]
    assert found == [(True, False, 0, True), (True, True, 1, False)]
    assert inside == [True, True] and not _torch.in_backward()


@pytest.mark.parametrize(("module", "name"), [(nn.GRU, "gru"), (nn.LSTMCell, "lstm_cell")])
def test_built_ins_look_their_kernels_up_at_each_call(x, monkeypatch, module, name):
    callers, kernel = [], getattr(_torch.KERNELS, name)

    def noting(*args):
        callers.append(dict(inspect.currentframe().f_back.f_locals))
        return kernel(*args)

    monkeypatch.setitem(vars(_torch.KERNELS), name, noting)
    (built := module(3, 2))(x)
    assert callers[0]["self"] is built and ("sorted_indices" in callers[0]) == (name == "gru")


def test_checkpoints_can_be_told_apart(x):
    seen = []

    def function(x):
        seen.append(_torch.checkpoint_frame())
        return x.sin()

    y = checkpoint(function, x, use_reentrant=False)
    assert isinstance(seen[0][0], _torch.FRAME_INIT[0])
    y.sum().backward()
    assert seen == [(seen[0][0], False), (seen[0][0], True)] and seen[0][0] is not None
    assert type(checkpoint(function, x, use_reentrant=True).grad_fn) is _torch.CHECKPOINT_NODE
    assert _torch.function_of(_torch.CHECKPOINT_NODE) is torch.utils.checkpoint.CheckpointFunction
    assert seen[2] == (None, False)


def test_versions_views_parameters_and_the_scale(x):
    y = x * 1
    view = y[0].mul_(2)
    assert _torch.base_of(view) is y and _torch.version(y) == 1
    assert list(_torch.own_parameters(nn.Linear(1, 1))) == ["weight", "bias"]
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(y)
    assert _torch.scale_of(scaler) == 8


def test_the_guards_around_our_own_maths(x):
    with torch.autocast("cpu"), _torch.without_autocast(), _torch.untracked():
        assert (x @ x.T).dtype == torch.float32 and not (x * 1).add_(1).requires_grad
    assert not _torch.transforming()
    assert torch.func.grad(lambda y: y * _torch.transforming())(torch.tensor(1.0)) == 1


def test_the_compiler_can_be_kept_off_a_function(x):
    def inner(y):
        return y + torch.compiler.is_dynamo_compiling()

    shell, eager = _torch.eager_shell(lambda y: inner(y)), _torch.eager(lambda y: inner(y))
    assert torch.compile(eager, backend="eager")(x)[0, 0] == 1
    assert torch.compile(shell, backend="eager")(x)[0, 0] == 2 and _torch.has_compiled()
    torch.compiler.reset()


@pytest.mark.cuda
def test_copies_of_a_layer_lie_in_one_buffer():
    rnn = nn.LSTM(2, 3, 2, bidirectional=True).cuda()
    weights = rnn._flat_weights[8:]
    copies = _torch.flat_copies(rnn, weights, 6)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 1
    assert all(map(torch.equal, copies, weights)) and _torch.wants_flat_weights(weights[0])


def test_hooks_children_and_cached_weights(x):
    handle = x.register_hook(print)
    assert _torch.revive_hooks(x) == {handle.id: print} and not _torch.revive_hooks(x + 1)
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    assert list(_torch.children(nn.Sequential(linear, linear))) == ["0", "1"]
    assert _torch.is_replica(nn.ReLU()._replicate_for_data_parallel()) > _torch.is_replica(linear)
    with nn.utils.parametrize.cached():
        assert linear.weight is _torch.cached_weights()[id(linear), "weight"]
    a, b = torch.ones(1), torch.ones(1)
    before = _torch.identity(a)
    torch.utils.swap_tensors(a, b)
    assert _torch.identity(b) == before != _torch.identity(a)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_products_of_onednn():
    x, weight, bias, plus = (torch.randn(shape) for shape in [(4, 3), (2, 3), (2,), (4, 2)])
    expected = x @ weight.T + bias
    packed = _torch.onednn_pack(weight, 4)
    assert torch.allclose(_torch.onednn_linear(x, packed, bias, None), expected, atol=1e-5)
    assert torch.allclose(_torch.onednn_linear(x, weight, bias, plus), expected + plus, atol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("hidden", [5, 64])
def test_where_onednn_keeps_its_gates(hidden):
    rnn, x = nn.LSTM(3, hidden, bias=False), torch.randn(1, 4, 3)
    i, _, g, _ = _torch.onednn_gates(rnn(x)[0]).chunk(4, 1)
    before_i, _, before_g, _ = (x[0] @ rnn.weight_ih_l0.T).chunk(4, 1)
    assert torch.allclose(i, before_i.sigmoid()) and torch.allclose(g, before_g.tanh(), atol=1e-6)
