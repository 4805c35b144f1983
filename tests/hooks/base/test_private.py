"""Each private torch API that the hooks rely on. A failure here names what torch has changed."""

import inspect

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sidecar.hooks._base import private, private_kernels


@pytest.fixture
def x():
    return torch.ones(2, 3, requires_grad=True)


def test_nodes_are_numbered_in_order_and_describe_their_gradients(x):
    before, y = private.next_node_id(), x.sin()
    assert private.node_id(y.grad_fn) == before == private.next_node_id() - 1
    assert private.node_id(y.grad_fn.next_functions[0][0]) == private.LEAF
    (like,) = private.gradient_metadata(y.grad_fn)
    assert (tuple(like.shape), like.dtype) == ((2, 3), torch.float32)
    assert torch.equal(y.grad_fn(torch.ones(2, 3)), x.cos())


def test_the_engine_is_entered_by_one_name(x, monkeypatch):
    calls, engine, inside = [], getattr(*private.ENGINE), []
    monkeypatch.setattr(*private.ENGINE, lambda *a, **k: calls.append((a, k)) or engine(*a, **k))
    x.register_hook(lambda grad: inside.append(private.in_backward()))
    x.sum().backward(retain_graph=True)
    torch.autograd.grad(x.sum(), x, create_graph=True)
    found = [(a[2], a[3], len(a[4]), k["accumulate_grad"]) for a, k in calls]
    assert found == [(True, False, 0, True), (True, True, 1, False)]
    assert inside == [True, True] and not private.in_backward()


@pytest.mark.parametrize(("module", "name"), [(nn.GRU, "gru"), (nn.LSTMCell, "lstm_cell")])
def test_built_ins_look_their_kernels_up_at_each_call(x, monkeypatch, module, name):
    callers, kernel = [], getattr(private.KERNELS, name)

    def noting(*args):
        callers.append(dict(inspect.currentframe().f_back.f_locals))
        return kernel(*args)

    monkeypatch.setitem(vars(private.KERNELS), name, noting)
    (built := module(3, 2))(x)
    assert callers[0]["self"] is built


def test_checkpoints_can_be_told_apart(x):
    seen = []

    def function(x):
        seen.append(private.checkpoint_frame())
        return x.sin()

    y = checkpoint(function, x, use_reentrant=False)
    assert isinstance(seen[0][0], private.FRAME_INIT[0])
    y.sum().backward()
    assert seen == [(seen[0][0], False), (seen[0][0], True)] and seen[0][0] is not None
    assert type(checkpoint(function, x, use_reentrant=True).grad_fn) is private.CHECKPOINT_NODE
    assert private.function_of(private.CHECKPOINT_NODE) is torch.utils.checkpoint.CheckpointFunction
    assert seen[2] == (None, False)


def test_versions_views_parameters_and_the_scale(x):
    y = x * 1
    view = y[0].mul_(2)
    assert private.base_of(view) is y and private.version(y) == 1
    assert list(private.own_parameters(nn.Linear(1, 1))) == ["weight", "bias"]
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(y)
    assert private.scale_of(scaler) == 8


def test_the_guards_around_our_own_maths(x):
    with torch.autocast("cpu"), private.without_autocast(), private.untracked():
        assert (x @ x.T).dtype == torch.float32 and not (x * 1).add_(1).requires_grad
    assert not private.transforming()
    assert torch.func.grad(lambda y: y * private.transforming())(torch.tensor(1.0)) == 1


def test_the_compiler_can_be_kept_off_a_function(x):
    def inner(y):
        return y + torch.compiler.is_dynamo_compiling()

    shell, eager = private.eager_shell(lambda y: inner(y)), private.eager(lambda y: inner(y))
    assert torch.compile(eager, backend="eager")(x)[0, 0] == 1
    assert torch.compile(shell, backend="eager")(x)[0, 0] == 2 and private.has_compiled()
    torch.compiler.reset()


@pytest.mark.cuda
def test_copies_of_a_layer_lie_in_one_buffer():
    rnn = nn.LSTM(2, 3, 2, bidirectional=True).cuda()
    weights = rnn._flat_weights[8:]
    copies = private_kernels.flat_copies(weights, "LSTM", 1, True)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 1
    assert all(map(torch.equal, copies, weights)) and private_kernels.wants_flat_weights(weights[0])


def test_hooks_children_and_cached_weights(x):
    handle = x.register_hook(print)
    assert private.revive_hooks(x) == {handle.id: print} and not private.revive_hooks(x + 1)
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    assert list(private.children(nn.Sequential(linear, linear))) == ["0", "1"]
    assert private.is_replica(nn.ReLU()._replicate_for_data_parallel()) > private.is_replica(linear)
    with nn.utils.parametrize.cached():
        assert linear.weight is private.cached_weights()[id(linear), "weight"]
    a, b = torch.ones(1), torch.ones(1)
    before = private.identity(a)
    torch.utils.swap_tensors(a, b)
    assert private.identity(b) == before != private.identity(a)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_products_of_onednn():
    x, weight, bias, plus = (torch.randn(shape) for shape in [(4, 3), (2, 3), (2,), (4, 2)])
    expected = x @ weight.T + bias
    packed = private.onednn_pack(weight, 4)
    assert torch.allclose(private.onednn_linear(x, packed, bias, None), expected, atol=1e-5)
    assert torch.allclose(private.onednn_linear(x, weight, bias, plus), expected + plus, atol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("hidden", [5, 64])
def test_where_onednn_keeps_its_gates(hidden):
    rnn, x = nn.LSTM(3, hidden, bias=False), torch.randn(1, 4, 3)
    i, _, g, _ = private.onednn_gates(rnn(x)[0]).chunk(4, 1)
    before_i, _, before_g, _ = (x[0] @ rnn.weight_ih_l0.T).chunk(4, 1)
    assert torch.allclose(i, before_i.sigmoid()) and torch.allclose(g, before_g.tanh(), atol=1e-6)


def test_a_node_id_can_be_used_up_without_a_graph(x):
    with torch.no_grad():
        before = private.next_node_id()
        assert before <= private.use_up_node_id(x) < private.next_node_id()
        assert not torch.is_grad_enabled()


def test_a_nested_run_of_the_engine_has_a_higher_id(x):
    ids, inner = [], torch.ones(1, requires_grad=True)
    inner.register_hook(lambda grad: ids.append(private.graph_task_id()))
    loss = inner.sum()
    x.register_hook(lambda grad: (ids.append(private.graph_task_id()), loss.backward(), grad)[2])
    x.sum().backward()
    assert private.graph_task_id() == -1 < ids[0] < ids[1]


def test_a_checkpoint_recomputes_through_an_attribute_of_its_frame(x):
    frames, calls = [], []
    y = checkpoint(
        lambda x: frames.append(private.checkpoint_frame()[0]) or x.sin(), x, use_reentrant=False
    )
    recompute = frames[0].recompute_fn
    frames[0].recompute_fn = lambda *args: calls.append(1) or recompute(*args)
    y.sum().backward()
    assert calls == [1]


def test_many_norms_are_taken_at_once_and_a_shard_is_found():
    from torch.distributed.tensor import DTensor

    norms = private.norms_of([torch.tensor([3e30, 4e30]), torch.ones(4)], dtype=torch.float64)
    assert [each.item() for each in norms] == pytest.approx([5e30, 2])
    assert "_local_tensor" in DTensor.__slots__


def test_operations_can_be_hidden_from_a_dispatch_mode_and_shown_again():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        private.hidden_from_modes(torch.mm, x, x)
        assert (private.count_dispatch_modes(), counter.get_total_flops()) == (1, 0)
        private.hidden_from_modes(private.seen_by_modes(torch.mm), x, x)
        assert (private.count_dispatch_modes(), counter.get_total_flops()) == (1, 16)


def test_make_fx_and_batched_gradients_count_as_transforms():
    seen, x = [], torch.ones(2, requires_grad=True)
    make_fx(lambda: seen.append(private.transforming()))()
    (y := x * 2).register_hook(lambda _: seen.append(private.transforming()))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, True] and not private.transforming()
