"""Fails when torch changes what its recurrent kernels leave in the graph."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from sidecar.hooks._base import private_kernels as private

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("retain", [False, True])
def test_keeps_graph(retain):
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.keeps_graph()))
    (x * 2).backward(retain_graph=retain)
    assert seen == [retain]


def test_any_autocast():
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()


def test_is_ordinary():
    x, seen = torch.ones(1, requires_grad=True), []

    def look(x):
        seen.append(private.is_ordinary())
        return x

    x.register_hook(look)
    look(x).backward()
    torch.vmap(look)(x)
    with torch.autograd.graph.save_on_cpu():
        look(x)
    assert seen == [True, False, False, False]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_hook_finds_its_node_with_the_output_still_saved():
    y, seen = nn.LSTM(2, 4)(torch.randn(3, 2, 2))[0], []
    y.grad_fn.register_hook(lambda *_: seen.append(private.onednn_output(private.running_node())))
    y.sum().backward()
    assert torch.equal(seen[0], y) and not seen[0].requires_grad


def test_saved_tensor_hooks():
    assert not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("lengths", [None, [3, 3], [3, 2]])
@pytest.mark.parametrize("projected", [0, 2])
def test_the_nodes_of_an_lstm(dtype, lengths, projected):
    rnn, x = nn.LSTM(2, 4, proj_size=projected, bidirectional=True).to(dtype), torch.ones(3, 2, 2)
    x = x.to(dtype)
    output, finals = rnn(pack_padded_sequence(x, lengths) if lengths else x)
    nodes = private.direction_nodes(output.data if lengths else output, 2)
    assert len(nodes) == 2
    for node in nodes:
        if private.suits_onednn(x, list(finals), lengths == [3, 2]):
            assert node.name() == private.ONEDNN_NODE
            assert private.onednn_workspace(node).dtype == torch.uint8
        else:
            c = {private.cell_state_node(h) for h in private.timestep_nodes(node)}
            assert len(c) == 3 and None not in c


def test_constant_factor():
    x = torch.ones(2, requires_grad=True)
    factors = [x.sum() * 8, torch.tensor(8.0) * x.sum(), x * 8, x[0] * x[1], x.sum() + 8]
    assert [private.constant_factor(each.grad_fn) for each in factors] == [8, 8, None, None, None]


def test_engine_callbacks_run_last_and_in_order():
    x, seen = torch.ones((), requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: private.when_engine_is_done(lambda: seen.append("first")))
    x.register_hook(lambda _: private.when_engine_is_done(lambda: seen.append("second")))
    x.register_hook(lambda _: seen.append("hook"))
    y.backward()
    assert seen == ["hook", "first", "second"]


def test_untraced_grad_keeps_its_graph_and_avoids_the_patched_entry(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", None)
    x = torch.tensor(3.0, requires_grad=True)
    y = x * x
    assert [private.untraced_grad(y, x, torch.tensor(k)) for k in (1.0, 2.0)] == [6, 12]
    assert x.grad is None


def test_maxima_keep_a_nan(device):
    tensors = [torch.tensor(each).to(device) for each in ([-1.0, -2.0], [1.0, torch.nan, 2.0])]
    first, second = private.maxima_of(tensors)
    assert first == -1 and second.isnan()
