"""The test device is strict where a card is, and its imitation of cuDNN is right."""

import copy
import threading

import pytest
import torch
from torch import nn

from tests.hooks.oracle import MODES, Case, Tape, close, no_waiting
from tests.mock_cuda import controls

pytestmark = pytest.mark.mock_cuda
DEVICE = torch.device("cuda", 0)


@pytest.fixture
def x():
    return torch.arange(4.0).cuda()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(4).add_(x),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.where(torch.ones(4, dtype=torch.bool), x, 0),
        lambda x: nn.GRU(4, 2).cuda()(x[None], torch.zeros(1, 2)),
    ],
)
def test_mixed_devices_raise(x, mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(x)


def test_a_number_on_the_host_may_be_mixed_in(x):
    product = torch.tensor(2.0) * x
    assert product.is_cuda and product.tolist() == [0, 2, 4, 6]


def test_a_deep_copy_has_memory_of_its_own(x):
    twin = copy.deepcopy(x)
    x.zero_()
    assert twin.is_cuda and twin.tolist() == [0, 1, 2, 3]


def test_new_memory_is_poisoned(x):
    assert torch.empty_like(x).isnan().all() and x.new_empty(2, dtype=torch.half).isnan().all()
    assert torch.empty(3, pin_memory=True).isnan().all()


WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
    "host indices": lambda x: x[torch.tensor([0, 1])],
    "to the host": lambda x: x.cpu(),
    "to the device": lambda x: torch.tensor([1.0], device=x.device),
    "pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_every_wait_can_be_made_to_raise(x, name):
    WAITS[name](x)
    with no_waiting(DEVICE), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_hooks_run_on_the_devices_thread_where_a_wait_raises_too(x):
    threads = []

    def hook(grad):
        threads.append(threading.get_ident())
        grad.sum().item()

    x.requires_grad_().register_hook(hook)
    with no_waiting(DEVICE), pytest.raises(RuntimeError, match="synchronizing"):
        x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.parametrize("finish", [controls.catch_up, torch.cuda.synchronize])
def test_copies_and_events_lag_until_the_device_catches_up(x, finish):
    event = torch.cuda.Event()
    with controls.lagging():
        with no_waiting(DEVICE):
            host = x.to("cpu", non_blocking=True)
            event.record()
            x.zero_()
        assert host.isnan().all() and not event.query()
        finish()
        assert host.tolist() == [0, 1, 2, 3] and event.query()
        assert not torch.cuda.current_stream().record_event().query()


def test_kernels_are_counted_on_every_thread_and_views_are_not(x):
    x.requires_grad_()
    with controls.counting() as kernels:
        torch._foreach_norm([x.detach(), x.detach()[1:]])
        x.view(2, 2).tanh().backward(x.detach().view(2, 2))
    assert kernels == {"_foreach_norm": 1, "tanh": 1, "tanh_backward": 1}


def test_products_are_rounded_to_tf32_on_request():
    one = torch.full((1, 1), 1 + 2**-15).cuda()
    assert (one @ one).item() > 1
    torch.set_float32_matmul_precision("high")
    try:
        assert (one @ one).item() == 1
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_generator_is_not_the_cpus(x):
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = nn.functional.dropout(x.repeat(8)) + torch.randn_like(x[0])
    torch.cuda.set_rng_state(state)
    assert torch.equal(nn.functional.dropout(x.repeat(8)) + torch.randn_like(x[0]), first)
    assert torch.equal(torch.get_rng_state(), host)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["batch", "unsorted"])
def test_cudnn_agrees_with_the_oracle(mode, layout):
    options = {"project": True, "layout": layout, "initial": True, "loss": "everything"}
    case, exact = (Case(mode, 2, True, **options).make(device=place) for place in (DEVICE, "cpu"))
    case.fused_loss().backward()
    exact.unrolled_loss(Tape()).backward()
    for ours, theirs in zip(case.take_grads(), exact.take_grads(), strict=True):
        close(ours, theirs)


def test_the_nodes_are_those_of_a_card(x):
    made = {
        "CudnnRnnBackward0": nn.GRU(4, 2).cuda()(x[None, None])[0],
        "ThnnFusedLstmCellBackward0": nn.LSTMCell(4, 2).cuda()(x[None])[0],
        "ThnnFusedGruCellBackward0": nn.GRUCell(4, 2).cuda()(x[None]),
    }
    assert [tensor.grad_fn.name() for tensor in made.values()] == list(made)


def test_cudnns_habits(x):
    rnn, x = nn.GRU(4, 2, 2).cuda(), x.expand(1, 2, 4)
    with torch.autocast("cuda", torch.bfloat16):
        assert rnn(x)[0].dtype == torch.float16
    with pytest.raises(RuntimeError, match="not contiguous"):
        rnn(x, x.new_zeros(2, 2, 2).mT)
    with pytest.raises(RuntimeError, match="training mode"):
        rnn.eval()(x)[0].sum().backward()
    with pytest.warns(match="single contiguous chunk"):
        copy.deepcopy(rnn)(x)


def test_cudnns_dropout_is_seeded_anew_with_the_generator(x):
    rnn, x = nn.GRU(4, 8, 2, dropout=0.5).cuda(), x.expand(3, 2, 4)
    torch.manual_seed(1)
    first, state = rnn(x)[0], torch.cuda.get_rng_state()
    assert not torch.equal(rnn(x)[0], first) and torch.equal(torch.cuda.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(rnn(x)[0], first)
