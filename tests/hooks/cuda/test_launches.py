"""How many operations recording adds on a device. The test device counts them exactly."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing._internal.distributed.fake_pg import FakeStore

from sidecar.hooks import capture, watch
from sidecar.hooks._incidents.detector import AnomalyDetector
from sidecar.readers import open_run
from tests.hooks.oracle import MODES, build, no_waiting
from tests.mock_cuda import controls

pytestmark = [pytest.mark.cuda, pytest.mark.mock_cuda]


def added(model, step, recording, steps=1):
    """The operations of each of some steps, beyond those of a step that nobody watches."""

    def count():
        model.zero_grad()
        with controls.counting() as operations, no_waiting(torch.device("cuda")):
            step()
        return operations.total()

    step()  # seeding cuDNN's dropout waits for the device
    plain = count()
    with recording():
        return [count() - plain for _ in range(steps)]


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_twice_the_timesteps_take_a_few_more_operations(device, mode, is_packed):
    def count(steps):
        x = torch.randn(steps, steps // 2, 2, device=device)
        if is_packed:
            x = pack_padded_sequence(x, range(steps, 0, -2))

        def step():
            output, finals = model(x)
            (output[0].sum() + finals[-1].sum()).backward()

        return added(model, step, lambda: capture(model, signals="state,reach,gates,inputs"))[0]

    model = build(mode, 2, 4, num_layers=2, bidirectional=True, dropout=0.2).to(device)
    # Each doubling adds 3 operations to a scan, and each of the four sites has at most 7 scans.
    assert 0 <= count(32) - count(16) == count(64) - count(32) <= 3 * 4 * 7


def test_a_stack_that_is_called_once_a_timestep_adds_no_operation_to_a_call(tmp_path, device):
    def count(steps):
        def step():
            state, outputs = None, []
            for x in torch.zeros(steps, 1, 3, 2, device=device):
                output, state = model(x, state)
                outputs.append(output)
            torch.cat(outputs).sum().backward()

        options = {"out": tmp_path / str(steps), "every": 1, "health": False, "incidents": "off"}
        return added(model, step, lambda: watch(model, **options), steps=2)[1]

    model = nn.LSTM(2, 4, 2).to(device)
    assert count(8) == count(16)


@pytest.mark.parametrize(
    ("kind", "length", "dropout", "most"),
    [(nn.LSTM, 100, 0.2, 80), (nn.GRU, 100, 0.0, 80), (nn.LSTM, 1000, 0.0, 100)],
)
def test_the_average_at_the_defaults(tmp_path, device, kind, length, dropout, most):
    """No later ten of the first 1,000 steps hold more than a record and a health check."""
    model, x = kind(2, 4, 2, dropout=dropout).to(device), torch.randn(length, 16, 2, device=device)

    def step():
        model(x)[0][-1].square().mean().backward()

    counts = added(model, step, lambda: watch(model, out=tmp_path), steps=11)
    assert max(counts[1:10]) <= 12 and sum(counts[1:]) <= 10 * most, counts
    assert set(open_run(tmp_path).health().step) == {0, 10}


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_step_that_is_not_recorded_under_ddp(tmp_path, device, monkeypatch, is_scaled):
    """This rank's own norm is taken before DDP writes the average, here a tenth, over it."""

    def tenth(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer().div_(10))
        return future

    readings = []
    monkeypatch.setattr(AnomalyDetector, "judge", lambda _, reading, step: readings.append(reading))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model = nn.LSTM(2, 4, 2, dropout=0.2).to(device)
        ddp, x = nn.parallel.DistributedDataParallel(model), torch.randn(9, 3, 2, device=device)
        ddp.register_comm_hook(None, tenth)
        scaler = torch.amp.GradScaler(init_scale=4.0, enabled=is_scaled)

        def step():
            with torch.autocast("cuda") if is_scaled else nullcontext():
                loss = ddp(x)[0].float().mean()
            scaler.scale(loss).backward()

        step(), step()  # DDP rebuilds its buckets once
        counts = added(model, step, lambda: watch(model, out=tmp_path, health=False), steps=4)
    finally:
        dist.destroy_process_group()
    assert max(counts[1:]) <= 12, counts
    assert readings[-1].own_norm == pytest.approx(10 * readings[-1].total_norm, rel=1e-3)
