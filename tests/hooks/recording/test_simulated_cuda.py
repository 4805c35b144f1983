"""The shipping CUDA path, driven by a simulated device."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.hooks._base import devices as _devices
from sidecar.hooks._intercept import contexts, cudnn, engine
from sidecar.hooks._recording import copy_queue, payload
from sidecar.readers import open_run
from tests.hooks.models import KINDS, Stepped, Tagger
from tests.hooks.oracle import Net, close
from tests.hooks.simulated import Simulated, hooks_on_another_thread

pytestmark = pytest.mark.simulated_cuda


@pytest.fixture
def gpu(monkeypatch):
    gpu, lay_out = Simulated(), payload.StatsSink.lay_out

    def still_being_computed(take):
        made = lay_out(take)
        parts = [(offset, tensor.clone()) for offset, tensor in made.parts]
        for _, tensor in parts:
            gpu.computing(tensor)
        return made._replace(parts=parts)

    monkeypatch.setitem(_devices.DEVICES, "cpu", lambda place: gpu)
    monkeypatch.setattr(payload.StatsSink, "lay_out", still_being_computed)
    for module in (copy_queue, engine, contexts):
        monkeypatch.setattr(module, "capturing", lambda: gpu.capturing)
    with ThreadPoolExecutor(1) as worker:
        moved = hooks_on_another_thread(torch.autograd._engine_run_backward, worker)
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", moved)
        yield gpu


def train(gpu, out):
    """Returns whether every stored number is right. The device lags two steps behind."""
    models, expected = nn.ModuleList(map(Tagger, KINDS)), []
    with watch(models, out=out, every=1, tensors=True), capture(models) as grads:
        with steer(models, clamp("*", "state", 0.1)):
            for step in range(5):
                sum(model(torch.randn(4, 2, 2)).sum() for model in models).backward()
                expected.append({key: grads[key] for key in grads})
                if step % 2:
                    gpu.pass_time()
        assert gpu.waits == 0, "training waited for the device"
    run = open_run(out)
    if run.steps().status.tolist() != ["stored"] * 5 or len(run.stats()) != 5 * 9 * 4:
        return False
    return all(
        np.array_equal(run.tensor(*key, step=step, rank=0), values)
        and np.allclose(
            run.stats(site=key[0], signal=key[1], steps=step).l2, values.norm(dim=(1, 2))
        )
        for step, grads in enumerate(expected)
        for key, values in grads.items()
    )


def test_records_arrive_whole_and_training_never_waits(gpu, tmp_path):
    assert train(gpu, tmp_path)
    assert gpu.threads == {threading.main_thread()} and len(gpu.sides) == 1
    assert not gpu.pinned, "the ring must be unregistered before it is unmapped"


def test_staging_when_pinning_fails(gpu, tmp_path):
    gpu.can_pin = False
    with pytest.warns(match="could not be pinned") as warned:
        assert train(gpu, tmp_path)
    assert len(warned) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_number_of_copies_does_not_grow_with_the_sequence(gpu, tmp_path, kind):
    model, copies = Tagger(kind), []
    with watch(model, out=tmp_path, every=1, signals="all"):
        for steps in (5, 50):
            model(torch.randn(steps, 2, 2)).sum().backward()
            copies.append(gpu.copies)
    assert copies == [2, 4]


def test_graph_capture_is_skipped_and_said(gpu, tmp_path):
    model, x = Tagger(), torch.randn(4, 2, 2)
    with watch(model, out=tmp_path, every=1), pytest.warns(match="CUDA graph"):
        for gpu.capturing in (False, True, False):
            copies = gpu.copies
            model(x).sum().backward()
            assert (gpu.copies == copies) == gpu.capturing
    steps = open_run(tmp_path).steps()
    assert steps.status.tolist() == ["stored", "dropped", "stored"]
    assert "CUDA graph" in steps.reason[1]


def test_a_graph_captured_between_chosen_steps_is_said_too(gpu, tmp_path):
    model = Tagger()
    with watch(model, out=tmp_path), pytest.warns(match="CUDA graph"):
        for gpu.capturing in (False, False, True, False):
            model(torch.randn(4, 2, 2)).sum().backward()
    assert "not_captured" in set(open_run(tmp_path).events().kind)


def test_a_record_is_committed_at_the_next_forward_pass(gpu, tmp_path):
    model, x = Tagger(), torch.randn(4, 2, 2)
    with watch(model, out=tmp_path) as recorder:
        model(x).sum().backward()
        gpu.pass_time()
        assert recorder._sender.writer.copy_queue.pending
        model(x)
        assert not recorder._sender.writer.copy_queue.pending


def test_second_order_nodes_are_not_taken_for_those_of_a_call(gpu):
    model, x = Tagger("custom"), torch.randn(4, 2, 2, requires_grad=True)

    def penalized():
        with capture(model, signals="inputs") as grads:
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
        return grads["rnn", "input.0"]

    # A new thread numbers its nodes from 0, as the device's does.
    with ThreadPoolExecutor(1) as fresh:
        close(fresh.submit(penalized).result(), x.grad, 1e-5)


@pytest.mark.parametrize("steered", [False, True])
def test_a_stepped_stack_keeps_one_flat_copy_of_each_layer(monkeypatch, steered):
    made = []

    def flat_copies(weights, *_):
        made.append(weights[0].shape[1])
        return [weight.detach().clone() for weight in weights]

    def train(model):
        for _ in range(2):
            model.zero_grad()
            model(x)[0].sum().backward()
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.data -= 0.1 * parameter.grad  # leaves the version as it was
        return list(model.parameters())

    monkeypatch.setattr(cudnn, "wants_flat_weights", lambda weight: True)
    monkeypatch.setattr(cudnn, "flat_copies", flat_copies)
    model, x = Stepped(nn.GRU(2, 3, 2)), torch.randn(5, 2, 2)
    model.rnn.bias_hh_l1.requires_grad_(False)
    expected, pointers = train(copy.deepcopy(model)), [p.data_ptr() for p in model.parameters()]
    with capture(model), steer(model, clamp("rnn", "h", 1e9)) if steered else nullcontext():
        for ours, theirs in zip(train(model), expected, strict=True):
            close(ours, theirs, 1e-5)
    assert made == [2, 3] and [p.data_ptr() for p in model.parameters()] == pointers


def test_running_out_of_memory_for_the_copies_does_not_stop_training(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cudnn, "wants_flat_weights", lambda weight: True)
    monkeypatch.setattr(cudnn, "flat_copies", full)
    model = Tagger("gru")
    with capture(model), pytest.warns(match="OutOfMemoryError"):
        model(torch.randn(4, 2, 2)).sum().backward()
    assert model.rnn.weight_hh_l0.grad.any()


def test_the_replicas_of_data_parallel_are_named():
    net = Net(rnn=nn.GRUCell(2, 3))
    replica = net.rnn._replicate_for_data_parallel()
    for name, parameter in net.rnn.named_parameters():
        setattr(replica, name, parameter.clone())
    with capture(net), pytest.warns(match="use DistributedDataParallel"):
        replica(torch.ones(1, 2)).sum().backward()
