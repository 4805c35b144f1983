"""`reach` runs a custom Function's backward a second time, and training must not notice."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.hooks import capture
from sidecar.hooks._signals.shadow import Refused, Shadow, refusal
from tests.hooks.oracle import Net, close

STEPS = 4
STACK = []


def slope(y):
    return 1 - y * y


def deletes_an_attribute(ctx, grad):
    y = ctx.y
    del ctx.y
    assert not hasattr(ctx, "y")
    return grad * slope(y)


def overwrites_what_it_saved(ctx, grad):
    return ctx.saved_tensors[0].square_().neg_().add_(1).mul_(grad)


def overwrites_like_a_kernel(ctx, grad):
    array = ctx.saved_tensors[0].numpy()
    array[...] = slope(array)
    return grad * ctx.saved_tensors[0]


def frees_the_storage(ctx, grad):
    made = grad * slope(ctx.saved_tensors[0])
    ctx.saved_tensors[0].untyped_storage().resize_(0)
    return made


def clears_what_it_saved(ctx, grad):
    (y,) = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return grad * slope(y) if ctx.needs_input_grad[0] else None


def pops_a_list(ctx, grad):
    return grad * slope(ctx.listed["y"].pop().mul_(-1))


def pops_the_modules_stack(ctx, grad):
    ctx.cell.calls += 1
    return grad * slope(ctx.cell.memory.stack.pop())


def pops_a_global_stack(ctx, grad):
    return grad * slope(STACK.pop())


def overwrites_an_array(ctx, grad):
    ctx.array **= 2
    return grad * torch.from_numpy(1 - ctx.array)


def recomputes(ctx, grad):
    with torch.enable_grad():
        x = ctx.x.detach().requires_grad_()
        x.tanh().backward(grad)
    return x.grad * torch.tensor([0.5]).mul_(2)


def draws_numbers(ctx, grad):
    ours, theirs = ctx.cell.generators
    drawn = random.random() + np.random.rand() + theirs.random()
    drawn += torch.rand(()) + torch.rand((), generator=ours)
    return grad * slope(ctx.y) + grad * 1e-13 * drawn.double()


def sets_a_grad(ctx, grad):
    extra = ctx.cell.extra
    extra.grad = grad.sum() if extra.grad is None else extra.grad + grad.sum()
    return grad * slope(ctx.y)


def writes_to_a_buffer(ctx, grad):
    ctx.cell.total[:1].add_(grad.sum())
    return grad * slope(ctx.y)


def hides_the_error(ctx, grad):
    with contextlib.suppress(Exception):
        ctx.cell.total.add_(1)
    return grad * slope(ctx.y)


def trains_a_parameter(ctx, grad):
    with torch.enable_grad():
        (ctx.cell.extra * grad.sum()).backward()
    return grad * slope(ctx.y)


def updates_running_statistics(ctx, grad):
    nn.functional.batch_norm(grad, ctx.cell.total, ctx.cell.total.clone(), training=True)
    return grad * slope(ctx.y)


def uses_an_inner_graph(ctx, grad):
    return torch.autograd.grad(ctx.inner[1], ctx.inner[0], grad)[0]


def tanh_with(backward):
    """A tanh that keeps its result in every way that the backwards above look for it."""

    def forward(ctx, x, cell):
        y = x.tanh()
        ctx.save_for_backward(y.clone())
        ctx.x, ctx.y, ctx.cell, ctx.listed = x, y.clone(), cell, {"y": [y.clone()]}
        ctx.array = y.numpy().copy()
        cell.memory.stack.append(y.clone())
        STACK.append(y.clone())
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            ctx.inner = leaf, leaf.tanh()
        return y

    def both(ctx, grad):
        return backward(ctx, grad), None

    both.__wrapped__ = backward
    methods = {"forward": staticmethod(forward), "backward": staticmethod(both)}
    return type("Tanh", (torch.autograd.Function,), methods).apply


class Cell(nn.Module):
    def __init__(self, tanh):
        super().__init__()
        self.tanh, self.mix, self.extra = tanh, nn.Linear(3, 3), nn.Parameter(torch.ones(()))
        self.register_buffer("total", torch.zeros(3))
        self.memory, self.calls = SimpleNamespace(stack=[]), 0
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x, h):
        return self.tanh(self.mix(h) + x, self)


def forward(net):
    h, states = torch.zeros(2, 3).double(), []
    for x in torch.linspace(-1, 1, STEPS * 6).view(STEPS, 2, 3).double():
        states.append(h := net.cell(x, h))
    return states


def build(tanh):
    STACK.clear()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return Net(cell=Cell(tanh)).double()


def state_of(net):
    """All that a second backward could have changed."""
    cell = net.cell
    tensors = [*(p.grad for p in net.parameters() if p.grad is not None), cell.total]
    tensors += [torch.get_rng_state(), cell.generators[0].get_state()]
    draws = random.random(), np.random.rand(), cell.generators[1].random()
    return [t.tolist() for t in tensors], draws, cell.calls, len(cell.memory.stack), len(STACK)


def plain_state(backward):
    net = build(tanh_with(backward))
    sum(forward(net)).sum().backward()
    return state_of(net)


@pytest.mark.parametrize(
    "backward",
    [
        deletes_an_attribute,
        overwrites_what_it_saved,
        overwrites_like_a_kernel,
        frees_the_storage,
        clears_what_it_saved,
        pops_a_list,
        pops_the_modules_stack,
        pops_a_global_stack,
        overwrites_an_array,
        recomputes,
        draws_numbers,
        sets_a_grad,
    ],
)
def test_reach_is_right_and_training_is_bit_identical(backward):
    net = build(tanh_with(backward))
    with capture(net, signals="reach") as grads:
        sum(forward(net)).sum().backward()
    assert state_of(net) == plain_state(backward)
    states = forward(build(lambda x, cell: x.tanh()))
    expected = torch.stack(torch.autograd.grad(states[-1].sum(), states)).flip(0)
    close(grads["cell", "reach.output"], expected, 1e-10)


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (writes_to_a_buffer, "aten::add_.Tensor twice on a tensor that it did not save"),
        (hides_the_error, "on a tensor that it did not save"),
        (trains_a_parameter, "`.grad` of a tensor twice"),
        (updates_running_statistics, "batch_norm twice"),
        (uses_an_inner_graph, "fails when it runs on copies"),
    ],
)
def test_what_cannot_be_undone_is_stopped_and_named(backward, reason):
    def rehearse(grads):
        shadow = Shadow()
        shadow.send((node._sequence_nr(), 0), grads[0])
        with pytest.raises(Refused, match=f"TanhBackward is on its way, and .*{reason}"):
            shadow.run(node)
        refused.append(node)

    net, refused = build(tanh_with(backward)), []
    states = forward(net)
    node = states[-1].grad_fn
    node.register_prehook(rehearse)
    sum(states).sum().backward()
    assert refused and state_of(net) == plain_state(backward)


def test_a_collective_is_stopped(tmp_path, monkeypatch):
    def all_reduces(ctx, grad):
        torch.distributed.all_reduce(grad)
        return grad

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    node, shadow = forward(build(tanh_with(all_reduces)))[-1].grad_fn, Shadow()
    shadow.send((node._sequence_nr(), 0), torch.ones(2, 3))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(Refused, match="other ranks"):
            shadow.run(node)
    finally:
        torch.distributed.destroy_process_group()


def test_the_users_saved_tensor_hooks_run_twice_only_if_allowed():
    x = torch.ones(2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box.pop()):
        once = x.sin()
    with torch.autograd.graph.save_on_cpu():
        offloaded = x.sin()
    refused = refusal([once.grad_fn], checkpointed=False, allow_functions=False)
    assert "saved-tensor hook of SinBackward0" in refused.reason and refused.is_users_function
    assert refusal([once.grad_fn], checkpointed=False, allow_functions=True) is None
    assert refusal([offloaded.grad_fn], checkpointed=False, allow_functions=False) is None
