"""On meta tensors reading a value raises, so nothing here can make a GPU's host wait."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from sidecar.hooks import capture, clamp, clip_norm, steer, watch
from sidecar.hooks._recording import record_copier, statistics
from sidecar.hooks._signals import masks
from sidecar.protocol.record import STATISTICS
from sidecar.readers import open_run
from tests.hooks.models import KINDS, Tagger
from tests.hooks.oracle import AllOperations, Net, no_waiting

RULES = clamp("rnn", "state", 0.1), clip_norm("rnn", "all", 1.0)


@pytest.fixture
def sent(monkeypatch):
    """A meta tensor cannot be copied out, so the records stop at the ring writer."""
    records = []
    monkeypatch.setattr(
        record_copier.RecordCopier, "send", lambda _, *record: records.append(record)
    )
    return records


@pytest.mark.parametrize("kind", [*KINDS, "packed"])
@pytest.mark.parametrize("steered", [False, True])
def test_capture_reduction_and_rules_read_no_value(tmp_path, sent, kind, steered):
    x = torch.empty(5, 3, 2, device="meta", requires_grad=True)
    scaled = {"loss_scale": lambda: torch.empty((), device="meta")}
    if kind == "packed":
        model = Net(rnn=torch.nn.LSTM(2, 4, bidirectional=True)).to("meta")
        order = torch.empty(3, dtype=torch.int64, device="meta")
        packed = PackedSequence(x.flatten(0, 1)[:9], torch.tensor([3, 3, 2, 1]), order, order)
    else:
        model = Tagger(kind).to("meta")
    choice = {"signals": "all,reach", **scaled}
    with watch(model, out=tmp_path, tensors=True, **choice), capture(model, **choice) as grads:
        rules = steer(model, *RULES, **scaled) if steered else nullcontext()
        with rules:
            (model.rnn(packed)[0].data if kind == "packed" else model(x)).sum().backward()
    ((record, parts),) = sent
    assert {(block.site, block.signal) for block in record.blocks_of(STATISTICS)} == set(grads)
    assert all(grads[key].is_meta for key in grads)
    end = max(block.offset for block in record.blocks_of(STATISTICS))  # health counts may follow
    assert all(part.is_meta for offset, part in parts if offset <= end)
    with pytest.raises(RuntimeError):
        parts[0][1].item()


class Counting(AllOperations):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__ and "detach" not in func.__name__:
            self.calls[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def kernels(model, steps):
    x = torch.empty(steps, 3, 2, device="meta")
    with Counting() as counting:
        model(x).sum().backward()
    return counting.calls.total()


@pytest.mark.parametrize("kind", ["cell", "custom"])
def test_a_loop_gains_no_kernel_per_timestep(tmp_path, sent, kind):
    model = Tagger(kind).to("meta").eval()
    kernels(model, 5)
    plain = kernels(model, 62) - kernels(model, 52)
    with watch(model, out=tmp_path, every=1, loops=False, health=False):
        kernels(model, 5)  # the first step copies what it holds
        assert kernels(model, 62) - kernels(model, 52) == plain
    assert len(sent) == 3


def test_the_scaler_is_not_asked_for_its_value(tmp_path, monkeypatch):
    for module in (statistics, masks):  # as on a device
        monkeypatch.setattr(module, "readable", lambda tensor: False)
    model, scaler = Tagger("gru"), torch.amp.GradScaler("cpu")
    with watch(model, out=tmp_path, health=False), steer(model, *RULES), Counting() as counting:
        scaler.scale(model(torch.randn(5, 3, 2)).sum()).backward()
    assert not [name for name in counting.calls if "scalar_dense" in name or "nonzero" in name]
    assert open_run(tmp_path).steps().loss_scale.tolist() == [65536]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_the_ring_is_pinned_and_nothing_waits(tmp_path, kind):
    device = torch.device("cuda", 0)
    model, x = Tagger(kind).to(device), torch.randn(5, 3, 2, device=device)
    pointers, scaler = [p.data_ptr() for p in model.parameters()], torch.amp.GradScaler()
    scaler.scale(model(x).sum()).backward()
    recorder = watch(model, out=tmp_path, every=1, signals="all", tensors=True)
    with recorder, capture(model) as grads:
        for steered in (False, True):
            with steer(model, *RULES) if steered else nullcontext(), no_waiting(device):
                with torch.autocast("cuda"):
                    loss = model(x).float().sum() / 1000
                scaler.scale(loss).backward()
        ring = memoryview(recorder._sender.link.ring)
        assert torch.frombuffer(ring, dtype=torch.uint8).is_pinned()
        ring.release()
    assert [p.data_ptr() for p in model.parameters()] == pointers
    stored = open_run(tmp_path).tensor(model.site, model.signal, step=1, rank=0)
    assert torch.equal(torch.from_numpy(stored), grads[model.site, model.signal].cpu())


@pytest.mark.cuda
def test_a_model_on_two_devices(tmp_path):
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    net = Net(a=torch.nn.GRU(2, 3).cuda(), b=torch.nn.GRU(3, 3).to(second))
    with watch(net, out=tmp_path), capture(net) as grads:
        net.b(net.a(torch.randn(4, 2, 2).cuda())[0].to(second))[0].sum().backward()
    for site in ("a.l0", "b.l0"):
        norms = torch.tensor(open_run(tmp_path).stats(site=site).l2.tolist()).float()
        assert torch.allclose(norms, grads[site, "h"].norm(dim=(1, 2)).cpu())


@pytest.mark.card("the test device has no CUDA graphs")
def test_a_real_graph_capture_is_not_broken(tmp_path):
    model, x = Tagger("cell").cuda(), torch.randn(4, 2, 2).cuda()
    graph, warm = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    warm.wait_stream(torch.cuda.current_stream())
    with watch(model, out=tmp_path, every=1), pytest.warns(match="CUDA graph"):
        with torch.cuda.stream(warm):
            model(x).sum().backward()
        torch.cuda.synchronize()
        expected = model.fc.weight.grad.clone()
        model.zero_grad()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        graph.replay()
    assert torch.allclose(model.fc.weight.grad, expected)
