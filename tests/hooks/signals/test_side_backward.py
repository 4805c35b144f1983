"""`reach` runs backward operations a second time, and training must not notice."""

import contextlib
import random
import threading

import pytest
import torch
from torch import nn

from sidecar.hooks import capture
from sidecar.hooks._signals.safe_nodes import KNOWN_PURE, why_not_twice
from tests.hooks.oracle import Net, close

STEPS = 4
CELLS = []
"""A backward finds the cell here, as a global."""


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
    return grad * slope(ctx.cell.stack.pop())


def overwrites_an_array(ctx, grad):
    ctx.array **= 2
    return grad * torch.from_numpy(1 - ctx.array)


def recomputes(ctx, grad):
    with torch.enable_grad():
        x = ctx.x.detach().requires_grad_()
        x.tanh().backward(grad)
    return x.grad * torch.tensor([0.5]).mul_(2)


def draws_numbers(ctx, grad):
    return grad * slope(ctx.y) * torch.rand(())


def writes_to_a_buffer(ctx, grad):
    CELLS[-1].total[:1].add_(grad.sum())
    return grad * slope(ctx.y)


def hides_the_error(ctx, grad):
    with contextlib.suppress(Exception):
        CELLS[-1].total.add_(1)
    return grad * slope(ctx.y)


def trains_a_parameter(ctx, grad):
    with torch.enable_grad():
        (CELLS[-1].extra * grad.sum()).backward()
    return grad * slope(ctx.y)


def updates_running_statistics(ctx, grad):
    nn.functional.batch_norm(grad, CELLS[-1].total, CELLS[-1].total.clone(), training=True)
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
        cell.stack.append(y.clone())
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            ctx.inner = leaf, leaf.tanh()
        return y

    def both(ctx, grad):
        return backward(ctx, grad), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(both)}
    return type("Tanh", (torch.autograd.Function,), methods).apply


class Cell(nn.Module):
    def __init__(self, tanh):
        super().__init__()
        self.tanh, self.mix, self.extra = tanh, nn.Linear(3, 3), nn.Parameter(torch.ones(()))
        self.register_buffer("total", torch.zeros(3))
        self.stack = []
        CELLS[:] = [self]

    def forward(self, x, h):
        return self.tanh(self.mix(h) + x, self)


def forward(net):
    h, states = torch.zeros(2, 3).double(), []
    for x in torch.linspace(-1, 1, STEPS * 6).view(STEPS, 2, 3).double():
        states.append(h := net.cell(x, h))
    return states


def build(tanh):
    torch.manual_seed(0)
    return Net(cell=Cell(tanh)).double()


def state_of(net):
    """All that a second backward could have changed."""
    cell = net.cell
    tensors = [*(p.grad for p in net.parameters() if p.grad is not None), cell.total]
    return [each.tolist() for each in (*tensors, torch.get_rng_state())], len(cell.stack)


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
        overwrites_an_array,
        recomputes,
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
        (draws_numbers, "random numbers twice, in aten::rand"),
        (pops_the_modules_stack, "uses ctx.cell"),
        (uses_an_inner_graph, "fails when it runs on copies"),
    ],
)
def test_a_side_effect_is_stopped_and_named(backward, reason):
    net = build(tanh_with(backward))
    with (
        pytest.warns(match=f"TanhBackward is on its way, and .*{reason}"),
        capture(net, signals="state,reach") as grads,
    ):
        sum(forward(net)).sum().backward()
    assert grads.keys() == [("cell", "output")] and state_of(net) == plain_state(backward)


def test_a_collective_is_stopped(tmp_path):
    def all_reduces(ctx, grad):
        torch.distributed.all_reduce(grad := grad.clone())
        return grad

    net = build(tanh_with(all_reduces))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.warns(match="other ranks"), capture(net, signals="reach"):
            sum(forward(net)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()


def test_what_another_thread_draws_meanwhile_is_not_drawn_again():
    def waits_for_a_thread(ctx, grad):
        thread = threading.Thread(target=lambda: drawn.add((random.random(), torch.rand(1).item())))
        thread.start()
        thread.join()
        return grad * slope(ctx.y)

    net, drawn = build(tanh_with(waits_for_a_thread)), set()
    with capture(net, signals="reach"):
        sum(forward(net)).sum().backward()
    assert [len(set(each)) for each in zip(*drawn, strict=True)] == [2 * STEPS - 1] * 2


def refusal(tensor, is_asked_for=False):
    return why_not_twice([tensor.grad_fn], False, is_asked_for)


def test_the_users_saved_tensor_hooks_run_twice_only_if_allowed():
    x = torch.ones(2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box.pop()):
        once = x.sin()
    with torch.autograd.graph.save_on_cpu():
        offloaded = x.sin()
    assert refusal(once) == ("a saved-tensor hook of SinBackward0 would run twice", True)
    assert refusal(once, is_asked_for=True) is None and refusal(offloaded) is None


def test_a_node_that_is_not_known_runs_twice_only_if_allowed():
    unknown = torch.ones(2, requires_grad=True).digamma()
    assert refusal(unknown).can_be_allowed and refusal(unknown, is_asked_for=True) is None
    nodes = dir(torch._C._functions)
    missing = [name for name in KNOWN_PURE if f"{name}Backward0" not in nodes]
    assert missing == ["torch::autograd::CopyBackwards"]


def test_a_function_that_changes_a_view_in_place_is_not_taken_for_one_of_torchs():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

    base = torch.ones(2, requires_grad=True) * 1
    Doubles.apply(base[:1])
    assert "CopySlices" in refusal(base).reason
    Doubles.forward = None  # the class lives on until the garbage collector runs
    assert refusal(base) is None
