"""Each backend against the oracle, and what happens when one is in doubt."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from sidecar import native
from sidecar.hooks import capture, watch
from sidecar.hooks._replay.backends import registry, timesteps, workspace
from sidecar.hooks._replay.backends.interface import StateRequest
from sidecar.hooks._replay.backends.workspace_layout import Regions
from sidecar.readers import open_run
from tests.hooks.oracle import Case, Net, Tape, build, cases, close, unroll

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def used(monkeypatch):
    """Counts the answers of each backend, in a process that has proved nothing yet."""
    counts = Counter()

    def counting(name, read):
        def counted(*args):
            found = read(*args)
            counts.update([name] * (found is not None))
            return found

        return counted

    monkeypatch.setattr(workspace, "PROVEN", {})
    monkeypatch.setattr(StateRequest, "replayed", counting("replay", StateRequest.replayed))
    readers = {"workspace": workspace._WorkspaceReader, "timesteps": timesteps._TimestepReader}
    for name, reader in readers.items():
        monkeypatch.setattr(reader, "read", counting(name, reader.read))
    return counts


def expect_oracle(case, tolerance):
    with capture(case.net) as grads:
        case.fused_loss().backward()
    tape = Tape()
    case.unrolled_loss(tape).backward()
    assert len(grads) == case.layers * (1 + case.both) * (1 + (case.mode == "LSTM"))
    for key in grads:
        close(grads[key], tape[key], tolerance, str(key))


@pytest.fixture(params=["C", "numpy"])
def either_sum(request, monkeypatch):
    """Runs a test with each of the two ways to add up the workspace."""
    if request.param == "numpy":
        monkeypatch.setattr(native, "LSTM", None)
    elif native.LSTM is None:
        pytest.skip("the C extension is not built")


@pytest.mark.parametrize(
    "backend", [pytest.param("workspace", marks=onednn), "timesteps", "replay"]
)
@settings(max_examples=25)
@given(case=cases)
def test_every_form(used, monkeypatch, backend, case):
    dtype, tolerance = torch.float64, 1e-9
    case.steps += 1
    if backend == "replay":
        monkeypatch.setattr(registry, "BACKENDS", ())
    elif backend == "workspace":
        case.mode, case.project, dtype, tolerance = "LSTM", False, torch.float32, 2e-5
        case.layout = {"sorted": "time", "unsorted": "batch"}.get(case.layout, case.layout)
        expect_oracle(case.make(dtype), tolerance)  # which proves it
    used.clear()
    expect_oracle(case.make(dtype), tolerance)
    assert used == {backend: case.layers * (1 + case.both)}


def run_lstm(sizes=(6, 3, 2, 4), prepare=lambda rnn: None, loss=lambda y: y.square().sum()):
    """A float32 LSTM's gradients, and the oracle's."""
    net, x, tape = Net(rnn=nn.LSTM(*sizes[2:])), torch.randn(sizes[:3]), Tape()
    with torch.no_grad():
        prepare(net.rnn)
    with capture(net) as grads:
        loss(net.rnn(x)[0]).backward()
    loss(unroll(net.rnn.double(), x.double(), tape)[0]).backward()
    return grads, tape


def expect_same(grads, tape, tolerance=2e-5):
    assert grads.keys()
    for key in grads:
        close(grads[key], tape[key], tolerance, str(key))


@onednn
@pytest.mark.parametrize("sizes", [(3, 5, 256, 17), (4, 2, 3, 64), (2, 33, 70, 256), (40, 1, 1, 1)])
def test_the_workspace_at_sizes_that_change_its_padding(used, either_sum, sizes):
    for _ in range(2):
        expect_same(*run_lstm(sizes))
    assert used == {"workspace": 2, "replay": 1}, "the replay proves it, once"


@onednn
def test_a_gradient_that_fades_to_nothing_still_proves_the_workspace(used):
    for _ in range(2):
        grads, _ = run_lstm((220, 4, 2, 256), loss=lambda y: y[-1].sum())
    assert grads["rnn.l0", "c"][0].abs().max() < 1e-38
    assert used == {"workspace": 2, "replay": 1}


@onednn
def test_shut_and_saturated_gates(used, either_sum):
    def saturate(rnn):
        rnn.bias_ih_l0[:12] = 30  # c grows by 1 a timestep
        rnn.bias_ih_l0[12:14] = -200

    run_lstm()
    expect_same(*run_lstm((20, 3, 2, 4), saturate))
    assert used == {"workspace": 2, "replay": 1}


@onednn
def test_each_timestep_of_a_vanishing_gradient(used, either_sum):
    run_lstm()
    grads, tape = run_lstm((100, 3, 2, 4), loss=lambda y: y[-1].sum())
    assert used["replay"] == 1 and tape["rnn.l0", "c"][0].abs().max() < 1e-12
    for key in grads:
        for ours, true in zip(grads[key], tape[key], strict=True):
            close(ours, true, 1e-3)


@onednn
def test_both_directions_of_a_stack_with_a_loss_on_everything(used, either_sum):
    for _ in range(2):
        used.clear()
        expect_oracle(Case(layers=2, both=True, loss="everything").make(torch.float32), 2e-5)
    assert used == {"workspace": 4}


@onednn
def test_the_workspace_is_freed_when_its_node_has_run(used):
    net, x, alive = Net(rnn=nn.LSTM(2, 4)), torch.randn(5, 3, 2, requires_grad=True), []
    with capture(net):
        inner = x * 1
        y = net.rnn(inner)[0]
        storage = StorageWeakRef(workspace.onednn_workspace(y.grad_fn).untyped_storage())
        assert not storage.expired()
        inner.register_hook(lambda _: alive.append(not storage.expired()))
        y.sum().backward()
    assert alive == [False] and used["workspace"] == 1


@pytest.mark.skipif(native.LSTM is None, reason="the C extension is not built")
def test_the_c_code_refuses_arrays_that_do_not_fit():
    good = np.zeros((2, 3, 4), np.float32)
    for bad in (good[0], good[:, :2], good.astype(float), good[..., ::-1]):
        with pytest.raises(ValueError, match="float32 rows of one shape"):
            native.LSTM.add_up(good.copy(), good.copy(), *[good] * 4, bad)


def rolled(name):
    return lambda found: found._replace(**{name: np.roll(getattr(found, name), 1, 0)})


def first_sample_wrong(found):
    """The checks of each pass look at the last sample, so only the proof can see this."""
    wrong = found.h_from_next.copy()
    wrong[:, 0] *= 2
    return found._replace(h_from_next=wrong)


def misread(monkeypatch, change):
    regions_of = workspace.regions_of
    monkeypatch.setattr(workspace, "regions_of", lambda *args: change(regions_of(*args)))


@onednn
@pytest.mark.parametrize("is_proven", [False, True])
@pytest.mark.parametrize("region", Regions._fields)
def test_a_wrong_layout_falls_back_to_the_replay(used, monkeypatch, is_proven, region):
    if is_proven:
        run_lstm()
        used.clear()
    misread(monkeypatch, rolled(region))
    expect_same(*run_lstm())
    assert used == {"replay": 1}


@onednn
def test_a_workspace_that_fails_its_proof_is_never_read_again(used, monkeypatch):
    misread(monkeypatch, first_sample_wrong)
    expect_same(*run_lstm())
    assert list(workspace.PROVEN.values()) == [False]
    used.clear()
    expect_same(*run_lstm())
    assert used == {"replay": 1}


@onednn
def test_a_workspace_of_another_size_is_not_read(used, monkeypatch):
    real = workspace.onednn_workspace
    monkeypatch.setattr(workspace, "onednn_workspace", lambda node: real(node).repeat(2))
    expect_same(*run_lstm())
    assert used == {"replay": 1}


@onednn
def test_a_failure_in_reading_the_workspace_does_not_reach_training(used, monkeypatch):
    monkeypatch.setattr(workspace, "onednn_workspace", lambda node: node.renamed_by_torch)
    expect_same(*run_lstm())
    assert used == {"replay": 1}


@onednn
def test_a_gradient_of_zero_proves_nothing(used):
    run_lstm(loss=lambda y: 0 * y.sum())
    assert not workspace.PROVEN


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
@pytest.mark.parametrize("way", ["retain", "create_graph", "checkpoint", "reentrant", "nested"])
def test_the_gradients_are_those_of_the_latest_pass(used, mode, way):
    net, x = Net(rnn=build(mode, 2, 4)), torch.randn(5, 3, 2, requires_grad=True)
    tape = Tape()
    unroll(net.rnn, x, tape)[0].square().sum().backward()
    for _ in range(2):
        with capture(net) as grads:
            if way in ("checkpoint", "reentrant"):
                y = checkpoint(lambda x: net.rnn(x)[0], x, use_reentrant=way == "reentrant")
            else:
                inner = x * 1
                y = net.rnn(inner)[0]
                y.sum().backward(retain_graph=True)
            if way == "nested":  # after the real pass has run the layer, a hook runs it again
                weight = net.rnn.weight_hh_l0
                ones = torch.ones_like(y)

                def again(_, y=y, weight=weight, ones=ones):
                    torch.autograd.grad(y, weight, ones, retain_graph=True)

                inner.register_hook(again)
            loss = y.square().sum()
            if way == "create_graph":
                torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
            else:
                loss.backward(retain_graph=way == "nested")
        expect_same(grads, tape)


@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_forward_nan_is_counted_at_its_timestep(tmp_path, mode, dtype):
    net, x = Net(rnn=build(mode, 2, 4, bidirectional=True)).to(dtype), torch.randn(5, 3, 2)
    with watch(net, out=tmp_path, every=1):
        for _ in range(3):
            net.rnn(x.to(dtype))[0].sum().backward()
        x[3, 1] = torch.nan
        net.rnn(x.to(dtype))[0].sum().backward()
    for (step, site, _), rows in open_run(tmp_path).stats().groupby(["step", "site", "signal"]):
        expected = [4, 4, 4, 4, 0] if site.endswith("reverse") else [0, 0, 0, 4, 4]
        assert list(rows.sort_values("t").forward_nonfinite) == (expected if step == 3 else [0] * 5)


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_a_loss_that_is_kept_holds_no_gradient(monkeypatch, mode):
    readers, reader_for = [], registry.BACKENDS
    noting = [
        lambda run, each=each: readers.append(each(run)) or readers[-1] for each in reader_for
    ]
    monkeypatch.setattr(registry, "BACKENDS", noting)
    net = Net(rnn=build(mode, 2, 4))
    with capture(net):
        loss = net.rnn(torch.randn(5, 3, 2))[0].sum()
        loss.backward()
        held = [x for value in vars(readers[-1]).values() for x in gc.get_referents(value)]
        assert not any(isinstance(x, torch.Tensor | tuple) for x in held)
        loss = net.rnn(torch.randn(5, 3, 2))[0].square().sum()
        torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    last = weakref.ref(readers.pop())
    del loss
    gc.collect()
    assert last() is None


def test_a_loss_on_c_alone_leaves_a_node_out(used):
    case = Case(loss="finals").make()
    with capture(case.net) as grads:
        case.net.rnn(case.x)[1][1].square().sum().backward()
    tape = Tape()
    unroll(case.net.rnn, case.x, tape)[1][1].square().sum().backward()
    expect_same(grads, tape, 1e-9)
