import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sidecar.hooks import clamp, steer, watch
from sidecar.readers import open_run
from tests.client.rig import rig  # noqa: F401
from tests.hooks.models import Elman, Tagger
from tests.hooks.oracle import AllOperations, Net


def test_memory_is_flat_over_many_steps(tmp_path, rig):  # noqa: F811
    """The rig puts the sidecar in its own process, so that its buffers do not count."""
    models, x = nn.ModuleList(map(Tagger, ["lstm", "cell", "custom"])), torch.randn(3, 2, 2)

    def blocks_after(steps):
        for step in range(steps):
            loss = sum(model(x).sum() for model in models)
            if step % 7 == 0:
                models[2](x)  # a graph that no backward pass frees
            loss.backward()
        gc.collect()
        return sys.getallocatedblocks()

    recording = watch(models, out=tmp_path, every=3, signals="state,inputs", on_full="block")
    with recording, steer(models, clamp("2.rnn", "output", 1)):
        early, late = blocks_after(300), blocks_after(450)
    assert late - early < 150, "that is less than one object per recorded step"
    assert len(open_run(tmp_path).steps().query("status == 'stored'")) == 250


class PeakMemory(AllOperations):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self.alive and storage.nbytes() > 10_000:
                    self.alive[key] = storage.nbytes()
                    weakref.finalize(storage, self.alive.pop, key)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("kind", ["fused", "cell", "custom"])
def test_params_never_holds_all_the_shares(tmp_path, kind):
    steps, size = 150, 512
    make = {"fused": nn.RNN, "cell": nn.RNNCell, "custom": Elman}[kind]
    net, x, h = Net(rnn=make(1, size)), torch.randn(steps, 1, 1), torch.zeros(1, size)
    with watch(net, out=tmp_path, signals="params"), PeakMemory() as memory:
        for x_t in [] if kind == "fused" else x:
            h = net.rnn(x_t, h)
        (net.rnn(x)[0] if kind == "fused" else h).sum().backward()
    assert 4 * size * size < memory.peak < steps * 4 * size * size / 4
    assert open_run(tmp_path).stats().groupby("signal").t.nunique().eq(steps).all()
