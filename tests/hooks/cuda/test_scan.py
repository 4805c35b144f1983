"""On a device the replay takes three operations a timestep, and gives the numbers of the CPU."""

import pytest
import torch

from sidecar.hooks import capture
from sidecar.hooks._replay import scan
from tests.hooks.cuda.twins import Oracle, loss_of, make
from tests.hooks.oracle import Net, close
from tests.mock_cuda import controls

pytestmark = pytest.mark.cuda


@pytest.mark.mock_cuda
@pytest.mark.parametrize("form", ["LSTM", "GRU"])
def test_three_kernels_a_timestep(device, form):
    def added_kernels(steps):
        x = torch.randn(steps, 3, 2).to(device)
        with controls.counting() as plain:
            loss_of(model(x)[0]).backward()
        with controls.counting() as recorded, capture(model):
            loss_of(model(x)[0]).backward()
        return recorded.total() - plain.total()

    model, _, _ = make(form, device, torch.float32)
    added_kernels(2)
    # Between these lengths, the parallel scan for `c` has the same number of levels.
    assert added_kernels(31) - added_kernels(24) == 3 * 7 * model.layers


@pytest.mark.parametrize("steps", [1, 2, 7, 20])
@pytest.mark.parametrize("form", ["LSTM", "GRU"])
def test_a_layer_in_several_chunks(device, monkeypatch, form, steps):
    monkeypatch.setattr(scan, "_DEVICE_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(scan, "_CHUNK_ROWS", 3 * 7)
    model, _, _ = make(form, device)
    x = torch.randn(steps, 3, 2).to(device, torch.float64)
    with capture(model) as grads:
        loss_of(model(x)[0]).backward()
    Oracle(model).backward(x).check(grads)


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

    net, weights = Net(cell=Cell(3, 3)).to(device), []
    for signals in ("state", "reach"):
        torch.manual_seed(0)
        net.zero_grad()
        with capture(net, signals=signals) as grads:
            net.cell(net.cell(net.cell(torch.ones(2, 3, device=device)))).sum().backward()
        weights.append(net.cell.weight.grad.clone())
    assert torch.equal(*weights) and grads.keys() == [("cell", "reach.output")]
