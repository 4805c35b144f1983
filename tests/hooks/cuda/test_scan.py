"""On a device the replay scans in parallel, and gives the numbers of the CPU."""

import pytest
import torch

from sidecar.hooks import capture
from tests.hooks.oracle import Net, close

pytestmark = pytest.mark.cuda


def test_a_huge_cell_state_that_decays_over_sixty_decades(device):
    """In float32, the products of the forget gates would underflow while `c` still matters."""
    found = []
    for where in ("cpu", device):
        torch.manual_seed(0)
        net, x = Net(rnn=torch.nn.LSTM(2, 4, bidirectional=True)), torch.randn(40, 3, 2)
        with torch.no_grad():
            for bias in (net.rnn.bias_ih_l0, net.rnn.bias_ih_l0_reverse):
                bias[4:8] = -3.5
        state = torch.zeros(2, 3, 4).to(where), torch.full((2, 3, 4), 1e37).to(where)
        with capture(net.to(where), signals="state,gates") as grads:
            net.rnn(x.to(where), state)[0].sum().backward()
        found.append(grads)
    on_cpu, on_device = found
    assert len(on_cpu.keys()) == 12
    for key in on_cpu.keys():  # noqa: SIM118
        close(on_device[key], on_cpu[key], 1e-4, str(key))


def test_a_custom_backward_that_draws_on_the_device_draws_once(device):
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * torch.rand_like(grad))

    class Cell(torch.nn.Linear):
        def forward(self, h):
            return Noisy.apply(super().forward(h))

    def train(signals):
        torch.manual_seed(0)
        net.zero_grad()
        with capture(net, signals=signals):
            net.cell(net.cell(net.cell(torch.ones(2, 3, device=device)))).sum().backward()
        return net.cell.weight.grad.clone()

    net = Net(cell=Cell(3, 3)).to(device)
    with pytest.warns(match="would draw random numbers twice"):
        assert torch.equal(train("state"), train("reach"))
