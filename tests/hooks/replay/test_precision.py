"""The replay's products keep full float32 precision, whatever the user's matmul setting."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, rule, steer
from sidecar.hooks._replay.arithmetic import matmul, rounds_products
from tests.hooks.oracle import AllOperations, Net, close

BACKENDS = torch.backends
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "matmul", "linear", "_linear_pointwise"}


def mix_both_apis():
    torch.set_float32_matmul_precision("high")
    BACKENDS.mkldnn.matmul.fp32_precision = "bf16"
    BACKENDS.cuda.matmul.fp32_precision = "ieee"


# How to choose each setting, and whether it allows rounding on the CPU and on CUDA.
SETTINGS = {
    "default": (lambda: None, False, False),
    "highest": (lambda: torch.set_float32_matmul_precision("highest"), False, False),
    "high": (lambda: torch.set_float32_matmul_precision("high"), True, True),
    "medium": (lambda: torch.set_float32_matmul_precision("medium"), True, True),
    "allow_tf32": (lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True), False, True),
    "all backends": (lambda: setattr(BACKENDS, "fp32_precision", "tf32"), True, True),
    "mixed": (mix_both_apis, True, False),
}
LAYERS = {
    "lstm": lambda: nn.LSTM(16, 64),
    "projected": lambda: nn.LSTM(16, 64, proj_size=32),
    "gru": lambda: nn.GRU(16, 64, bidirectional=True),
    "rnn": lambda: nn.RNN(16, 64),
    "large enough for oneDNN": lambda: nn.GRU(16, 160),
}


@pytest.fixture(autouse=True)
def default_setting():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul):
        backend.fp32_precision = "none"


class Rounding(AllOperations):
    """Stands for hardware that rounds float32 products to bfloat16, which few processors do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ in PRODUCTS and result.dtype == torch.float32:
            result.copy_(result.bfloat16())
        return result


def error_of_a_steered_backward(layer):
    """The largest relative error of a backward pass that the replay does, against autograd."""
    net, x = Net(rnn=LAYERS[layer]()), torch.randn(5, 20, 16, requires_grad=True)
    exact, exact_x = copy.deepcopy(net).double(), x.detach().double().requires_grad_()
    exact.rnn(exact_x)[0].square().sum().backward()
    with steer(net, clamp("rnn", "h", 1e9)):
        chosen = BACKENDS.mkldnn.matmul.fp32_precision
        BACKENDS.mkldnn.matmul.fp32_precision = "ieee"  # some processors would round the forward
        loss = net.rnn(x)[0].square().sum()
        BACKENDS.mkldnn.matmul.fp32_precision = chosen
        with Rounding():
            loss.backward()
    pairs = zip([x, *net.parameters()], [exact_x, *exact.parameters()], strict=True)
    return max((ours.grad - true.grad).norm() / true.grad.norm() for ours, true in pairs)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("setting", ["high", "medium", "all backends", "mixed"])
def test_no_product_of_the_replay_is_rounded(setting, layer):
    SETTINGS[setting][0]()
    assert error_of_a_steered_backward(layer) < 1e-5


@pytest.mark.parametrize("layer", LAYERS)
def test_by_default_products_stay_in_float32_where_the_stand_in_rounds_them(layer):
    assert error_of_a_steered_backward(layer) > 1e-4


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_way_to_allow_rounding_is_seen(setting):
    choose, on_cpu, on_cuda = SETTINGS[setting]
    choose()
    assert rounds_products(torch.ones(1)) == on_cpu
    assert rounds_products(SimpleNamespace(dtype=torch.float32, is_cuda=True)) == on_cuda
    assert not rounds_products(torch.ones(1, dtype=torch.float64))


def test_a_batched_product_keeps_its_type_and_precision():
    left, right = torch.randn(3, 8, 5), torch.randn(3, 5, 4)
    torch.set_float32_matmul_precision("medium")
    with Rounding():
        product = matmul(left, right)
    assert product.dtype == torch.float32
    close(product, left.double() @ right.double(), 1e-6)


def test_the_users_setting_holds_in_the_middle_of_a_replay():
    def note(grad, at):
        seen.add((torch.get_float32_matmul_precision(), BACKENDS.cuda.matmul.allow_tf32))
        return grad

    net, seen = Net(rnn=nn.GRU(2, 3)), set()
    torch.set_float32_matmul_precision("medium")
    with steer(net, rule("rnn", "h", note)), capture(net) as grads:
        net.rnn(torch.randn(4, 2, 2))[0].sum().backward()
    assert seen == {("medium", True)}
    assert grads["rnn.l0", "h"].dtype == torch.float32
