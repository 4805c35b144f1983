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
