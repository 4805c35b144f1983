"""Which calls form a sequence."""

import pytest
import torch
from torch import nn

from sidecar.hooks import capture
from tests.hooks.models import Elman
from tests.hooks.oracle import Net, close


@pytest.fixture(params=["built in", "custom"])
def net(request):
    return Net(cell=nn.GRUCell(2, 4) if request.param == "built in" else Elman()).double()


def chain(net, steps, h=None, between=lambda h: h):
    """Yields each state, with its gradient retained."""
    h = torch.zeros(3, 4).double() if h is None else h
    for _ in range(steps):
        h = net.cell(torch.randn(3, 2).double(), between(h))
        h.retain_grad()
        yield h


def expect(grads, *sequences):
    assert grads.sequences("cell") == len(sequences)
    for number, states in enumerate(sequences):
        close(grads[(*grads.keys()[0], number)], torch.stack([h.grad for h in states]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_one_encoder_on_two_inputs(net, interleaved):
    with capture(net) as grads:
        if interleaved:
            a, b = zip(*zip(chain(net, 4), chain(net, 4), strict=True), strict=True)
        else:
            a, b = list(chain(net, 4)), list(chain(net, 2))
        (a[-1] * b[-1]).sum().backward()
    expect(grads, a, b)
    with pytest.raises(KeyError, match="has 2 sequences"):
        grads[grads.keys()[0]]
    with pytest.raises(KeyError, match="has 2 sequences"):
        grads.mask("cell")
    assert grads.mask("cell", sequence=1).shape == (len(b), 3)


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h * torch.tensor([[1.0], [0.0], [1.0]]),
        lambda h: torch.stack(list(h.unbind())).float().double(),
        lambda h: (h @ h.T).softmax(1) @ h,
    ],
    ids=["mask", "restacking", "attention"],
)
def test_operations_between_calls_keep_one_sequence(net, between):
    with capture(net) as grads:
        states = list(chain(net, 4, between=between))
        states[-1].sum().backward()
    expect(grads, states)


def test_detaching_ends_a_sequence(net):
    with capture(net) as grads:
        a = list(chain(net, 3))
        b = list(chain(net, 4, a[-1].detach()))
        (a[-1] + b[-1]).sum().backward()
    expect(grads, a, b)


def test_a_second_branch_starts_a_sequence(net):
    with capture(net) as grads:
        trunk = list(chain(net, 3))
        first, second = list(chain(net, 1, trunk[-1])), list(chain(net, 2, trunk[-1]))
        (first[-1] + second[-1]).sum().backward()
    expect(grads, trunk + first, second)


def test_an_evaluation_in_between_is_no_part_of_the_step(net):
    with capture(net) as grads:
        unused = list(chain(net, 5))
        states = list(chain(net, 2))
        with torch.no_grad():
            net.cell(torch.randn(3, 2).double(), states[-1])
        states += chain(net, 1, states[-1])
        states[-1].sum().backward()
    expect(grads, states)
    assert unused[-1].grad is None


def test_a_fused_module_on_two_inputs():
    net = Net(encoder=nn.LSTM(2, 3))
    with capture(net) as grads:
        a, b = (net.encoder(torch.randn(steps, 1, 2))[0] for steps in (4, 6))
        (a.sum() + b.sum()).backward()
    assert [len(grads["encoder.l0", "h", number]) for number in (0, 1)] == [4, 6]


def test_a_named_readout_is_one_sequence_in_call_order():
    net = Net(fc=nn.Linear(2, 1))
    with capture(net, sites=["fc"]) as grads:
        net.eval()
        kept = net.fc(torch.ones(1, 2))
        net.train()
        for _ in range(2):
            sum(k * net.fc(torch.ones(1, 2)).sum() for k in range(4)).backward()
            assert grads["fc", "output"].flatten().tolist() == [0, 1, 2, 3]
    assert kept.requires_grad


def test_a_long_loop_with_a_readout_is_searched_once(monkeypatch):
    """Each readout leads back through the whole recurrence, which must not cost T squared."""
    from sidecar.hooks._graph import history

    searched, sources = [], history.sources
    monkeypatch.setattr(history, "sources", lambda node: searched.append(1) or sources(node))
    net, h, loss = Net(cell=nn.RNNCell(1, 2), fc=nn.Linear(2, 1)), None, 0
    with capture(net) as grads:
        for x in torch.randn(2000, 1, 1):
            h = net.cell(x, h)
            loss = loss + net.fc(h).sum()
        loss.backward()
    assert grads.keys() == [("cell", "h")] and 2000 < len(searched) < 20 * 2000


def test_paths_leave_out_wrappers_and_patterns_choose_among_sites():
    net = Net(encoder=Net(rnn=nn.GRU(2, 2, 2, bidirectional=True)), fc=nn.Linear(4, 1))

    def sites(chosen):
        with capture(nn.DataParallel(net), sites=chosen) as grads:
            net.fc(net.encoder.rnn(torch.randn(3, 1, 2))[0]).sum().backward()
        return [site.removeprefix("encoder.rnn.") for site, _ in grads]

    assert sites("encoder.rnn") == sites("*") == ["l0", "l0_reverse", "l1", "l1_reverse"]
    assert sites("*.l1*") == ["l1", "l1_reverse"]
    assert sites("encoder.rnn.l0, fc") == ["l0", "fc"]


def test_call_order_starts_again_after_another_models_step():
    generator, critic = Net(fc=nn.Linear(2, 1)), nn.Linear(1, 1)
    with capture(generator, sites="fc") as grads:
        for last in (False, False, True):
            fake = torch.stack([generator.fc(torch.ones(1, 2)) for _ in range(5)])
            critic(fake if last else fake.detach()).sum().backward()
    assert grads.mask("fc").tolist() == [[True]] * 5


def test_a_readout_on_a_whole_sequence_leaves_out_the_forward_passes_of_other_losses():
    net, x = Net(rnn=nn.GRU(2, 3), fc=nn.Linear(3, 1)), torch.randn(5, 1, 2)
    with capture(net, time_dim={"fc": 0}) as grads:
        outputs = [net.fc(net.rnn(x)[0]) for _ in range(3)]
        for k in (1, 0, 2):
            (outputs[k] * (k + 1)).sum().backward()
            assert grads["fc", "output"].flatten().tolist() == [k + 1] * 5


def test_a_readout_on_the_chunks_of_one_input_keeps_pace_with_the_recurrence():
    net, h = Net(rnn=nn.GRU(2, 3), fc=nn.Linear(3, 1)), None
    with capture(net, time_dim={"fc": 0}) as grads:
        for chunk in torch.randn(3, 2, 1, 2):
            states, h = net.rnn(chunk, h)
            output = net.fc(states)
        output.sum().backward()
    assert grads.mask("fc").flatten().tolist() == [False] * 4 + [True] * 2
