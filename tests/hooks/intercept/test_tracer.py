"""The tracer's patches and state: what they may change, and that they leave nothing behind."""

import gc
import sys
import threading
import types
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import sidecar
from sidecar import hooks
from sidecar.hooks import capture, clamp, rule, steer, tap
from sidecar.hooks import tap as mark
from sidecar.hooks._base import private
from sidecar.hooks._graph import saved
from sidecar.hooks._graph.backward import BackwardPass
from sidecar.hooks._intercept.process import TRACER
from tests.hooks.models import Elman, Tagger
from tests.hooks.oracle import Net, close

X = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0))


def patchable():
    """Everything in torch that the tracer could have replaced."""
    owners = (torch.autograd, torch._VF, torch.amp.GradScaler, CheckpointFunction, nn.Module)
    owners += (nn.LSTM, nn.GRUCell, torch.no_grad, torch.enable_grad, torch.set_grad_enabled)
    return [dict(vars(owner)) for owner in owners]


@contextmanager
def decorated_off():
    with torch.no_grad(), torch.set_grad_enabled(False):
        yield


@pytest.mark.parametrize("off", [lambda: torch.set_grad_enabled(False), decorated_off])
def test_a_call_with_gradients_off_in_a_reentrant_checkpoint_is_no_timestep(off):
    def segment(h, xs):
        for x in xs:
            with off():
                cell(x, h)
            h = cell(x, h)
        return h

    def run(call):
        h = torch.zeros(3, 4, requires_grad=True)
        with capture(cell) as grads:
            for xs in X.chunk(2):
                h = call(h, xs)
            h.sum().backward()
        return grads["model", "h"]

    cell = nn.GRUCell(2, 4)
    close(run(lambda *args: checkpoint(segment, *args, use_reentrant=True)), run(segment), 1e-6)


def test_a_grad_mode_that_a_checkpoint_cannot_follow_is_named():
    def segment(h):
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        torch.set_grad_enabled(before)
        return cell(X[0], h)

    cell, h = nn.GRUCell(2, 4), torch.zeros(3, 4, requires_grad=True)
    with capture(cell), pytest.warns(match="recomputed other calls"):
        checkpoint(segment, h, use_reentrant=True).sum().backward()


def test_reach_of_a_built_in_does_not_run_another_modules_backward_twice():
    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: calls.append(1) or grad)

    class Cell(Elman):
        def forward(self, x, h):
            return Counted.apply(super().forward(x, h))

    net, calls = Net(rnn=nn.LSTM(2, 4), cell=Cell()), []
    with capture(net, signals="h,reach.h") as grads:
        h = net.rnn(X)[0][-1]
        for x in X:
            h = net.cell(x, h)
        h.sum().backward()
    assert len(calls) == len(X) and grads.keys() == [("rnn.l0", "reach.h"), ("rnn.l0", "h")]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_taps_link_however_many_nodes_have_been_made(monkeypatch, checkpointed):
    """Every node id that the hooks see is made as large as after a very long run."""
    node_id, next_node_id, made = private.node_id, private.next_node_id, 2**60
    later = {
        "node_id": lambda node: min(node_id(node) + made, private.LEAF),
        "next_node_id": lambda: next_node_id() + made,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("sidecar.hooks.") and module is not private:
            for function in later.keys() & vars(module).keys():
                monkeypatch.setattr(module, function, later[function])

    def twice(z):
        return tap(tap(z * w, "z") * w, "z")

    w = torch.full((1,), 0.5, requires_grad=True)
    with capture({"w": w}, signals="output") as grads:
        z = twice(w * 1)
        (checkpoint(twice, z, use_reentrant=True) if checkpointed else twice(z)).sum().backward()
    assert grads["z", "output"].flatten().tolist() == [0.125, 0.25, 0.5, 1]


@pytest.mark.parametrize("packs_inside", [False, True])
def test_a_subclass_that_calls_the_kernel_on_an_unsorted_packed_batch(packs_inside):
    def pack(x):
        return pack_padded_sequence(x, [1, 6, 2], enforce_sorted=False)

    class Direct(nn.GRU):
        def forward(self, given):
            batch = pack(given) if packs_inside else given
            start = batch.data.new_zeros(1, 3, self.hidden_size)
            options = (True, 1, 0.0, self.training, False)
            return torch._VF.gru(batch.data, batch.batch_sizes, start, self._flat_weights, *options)

    model, plain = Direct(2, 3), nn.GRU(2, 3)
    plain.load_state_dict(model.state_dict())
    with capture(model) as actual, capture(plain) as expected:
        (model(X if packs_inside else pack(X))[1].sum() + plain(pack(X))[1].sum()).backward()
    assert actual.mask("model.l0").sum(0).tolist() == [1, 6, 2]
    close(actual["model.l0", "h"], expected["model.l0", "h"], 1e-6)


@pytest.mark.parametrize("other", ["unrelated", "same"])
def test_another_open_handle_does_not_change_a_signals_name(other):
    class Sometimes(Elman):
        def forward(self, x, h, both):
            h = super().forward(x, h)
            return (h, 2 * h) if both else h

    cell = Sometimes()
    with capture(cell if other == "same" else nn.GRU(1, 1)):
        for both in (True, False):
            with capture(cell, loops=False) as grads:
                h = torch.zeros(3, 4)
                for x in X:
                    h = sum(cell(x, h, both)) if both else cell(x, h, both)
                h.sum().backward()
    assert grads.keys() == [("model", "output")]


def test_an_attribute_called_tap_does_not_excuse_a_mistyped_site():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.tap = nn.GRU(2, 4), nn.Linear(4, 1)

        def forward(self, x):
            return self.tap(self.rnn(x)[0])

    with pytest.raises(ValueError, match="no site matches 'rnnn'"):
        capture(Model(), sites="rnnn")


class Renamed(nn.Linear):
    def forward(self, x):
        return mark(super().forward(x), type(self).__name__)


class Qualified(nn.Linear):
    def forward(self, x):
        return hooks.tap(super().forward(x), type(self).__name__)


class Imported(nn.Linear):
    def forward(self, x):
        from sidecar.hooks import tap as local

        return local(super().forward(x), type(self).__name__)


class TopLevel(nn.Linear):
    def forward(self, x):
        return sidecar.tap(super().forward(x), type(self).__name__)


@pytest.mark.parametrize("kind", [Renamed, Qualified, Imported, TopLevel])
def test_a_tap_can_be_named_however_it_was_imported(kind):
    with capture(model := kind(2, 1), sites=kind.__name__) as grads:
        model(X).sum().backward()
    assert grads[kind.__name__, "output"].eq(1).all()


@pytest.mark.parametrize("kind", ["lstm", "cell", "custom"])
def test_a_failure_of_recording_does_not_stop_a_site_with_a_rule(monkeypatch, kind):
    def gradient():
        model.zero_grad()
        model(X).sum().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    model = Tagger(kind).eval()
    with steer(model, clamp(model.site, model.signal, 0.01)):
        expected = gradient()
        monkeypatch.setattr(saved.SavedTensors, "keep", lambda *_: 1 / 0)
        with capture(model), pytest.warns(match="ZeroDivisionError.* Training goes on"):
            assert all(map(torch.equal, gradient(), expected))


@pytest.mark.parametrize("steered", [False, True])
def test_closing_before_a_checkpoint_recomputes_leaves_torch_as_it_was(steered):
    model, before = Tagger().eval(), patchable()
    expected = torch.autograd.grad(model(X).sum(), model.rnn.weight_hh_l0)[0]
    with steer(model, clamp("rnn", "h", 0)) if steered else capture(model):
        output = checkpoint(model, X, use_reentrant=False)
    assert patchable() == before
    close(torch.autograd.grad(output.sum(), model.rnn.weight_hh_l0)[0], expected, 1e-5)
    assert patchable() == before and not TRACER.registry.entries


def test_checkpoints_that_overlap_on_two_threads_leave_torch_as_it_was():
    def run(inside, leave_after, left):
        def segment(h):
            inside.set()
            leave_after.wait(60)
            return cell(X[0], h)

        checkpoint(segment, torch.zeros(3, 4, requires_grad=True), use_reentrant=True)
        left.set()

    cell, before = nn.GRUCell(2, 4), patchable()
    first_in, second_in, first_out, second_out = (threading.Event() for _ in range(4))
    with capture(cell):
        threading.Thread(target=run, args=(first_in, second_in, first_out)).start()
        assert first_in.wait(60)
        run(second_in, first_out, second_out)
    assert first_out.is_set() and patchable() == before


class Registered:
    def __init__(self, h):
        self.h = h


_pytree.register_pytree_node(Registered, lambda s: ([s.h], None), lambda v, _: Registered(*v))


def test_state_in_a_class_that_is_registered_with_pytree():
    class Boxing(Elman):
        def forward(self, x, state):
            h = super().forward(x, state.h)
            h.register_hook(expected.append)
            return h.sum(1), Registered(h)

    cell, state, expected = Boxing(), Registered(torch.zeros(3, 4)), []
    with capture(cell) as grads:
        for x in X:
            y, state = cell(x, state)
        y.sum().backward()
    close(grads["model", "output.1"], torch.stack(expected[::-1]), 1e-6)


@pytest.mark.parametrize("signal", ["output", "inputs"])
def test_a_rule_on_a_module_with_a_read_only_mapping_argument(signal):
    class Biased(Elman):
        def forward(self, x, h, extra):
            return super().forward(x, h + extra["b"])

    cell, bias, h = Biased(), torch.ones(4, requires_grad=True), torch.zeros(3, 4)
    with steer(cell, rule("model", signal, lambda grad, at: 0 * at.inputs[2]["b"].sum() * grad)):
        for x in X:
            h = cell(x, h, types.MappingProxyType({"b": bias}))
        h.sum().backward()
    assert not bias.grad.any()


def test_a_paused_pass_is_neither_recorded_nor_steered():
    model, x = Tagger("gru"), X.clone().requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), x)[0]
    with capture(model) as grads, steer(model, clamp("rnn", "h", 0)), TRACER.passes.paused():
        close(torch.autograd.grad(model(x).sum(), x)[0], expected, 1e-5)
    assert not grads.keys()


def test_ctrl_c_at_the_end_of_a_pass_keeps_no_graph_alive(monkeypatch):
    remove_hooks = BackwardPass.remove_hooks

    def interrupt(backward):
        remove_hooks(backward)
        raise KeyboardInterrupt

    monkeypatch.setattr(BackwardPass, "remove_hooks", interrupt)
    cell, h = Elman(), torch.zeros(3, 4)
    with capture(cell, signals="params"):
        for x in X:
            h = cell(x, h)
        loss = weakref.ref(h := h.sum())
        with pytest.raises(KeyboardInterrupt):
            h.backward()
    del h
    gc.collect()
    assert loss() is None
