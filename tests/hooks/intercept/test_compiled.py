"""TorchScript and torch.compile keep working, and what they hide is named."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, steer, watch
from sidecar.readers import open_run
from tests.hooks.compiled.models import Bare, Elman, Stepped, batch
from tests.hooks.models import Tagger
from tests.hooks.oracle import Net, close

X = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))


pytestmark = pytest.mark.usefixtures("fresh_compiler")


def plain_capture(model):
    with capture(model) as grads:
        model(X).sum().backward()
    return grads[model.site, model.signal]


@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_fused_module_in_a_compiled_model_is_recorded(compile_first, whole_step):
    model = Tagger("lstm").eval()
    expected, compiled = plain_capture(model), torch.compile(model, backend="aot_eager")

    def step():
        (model if whole_step else compiled)(X).sum().backward()

    step = torch.compile(step, backend="aot_eager") if whole_step else step
    if compile_first:
        step()
    with capture(compiled) as grads:
        for _ in range(2):
            step()
            close(grads["rnn.l0", "h"], expected, 1e-6)
    with steer(compiled, clamp("rnn", "h", 0)):
        model.zero_grad()
        step()
    assert not model.rnn.weight_hh_l0.grad.any()


def test_a_graph_that_was_compiled_before_recording_began_is_named():
    model, graphs = Tagger("custom"), []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    compiled(X)
    with (
        pytest.warns(match="'rnn' is not captured: .*Begin recording before") as caught,
        capture(compiled) as grads,
    ):
        compiled(X).sum().backward()
    assert len(graphs) == 1 and model.fc.weight.grad is not None
    assert len(caught) == 1
    with pytest.raises(KeyError, match=r"torch\.compile"):
        grads["rnn", model.signal]


@pytest.mark.parametrize("kind", ["cell", "custom"])
def test_a_rule_inside_a_graph_raises_and_its_advice_works(kind):
    model = Tagger(kind)
    compiled = torch.compile(model, backend="eager")
    with steer(model, clamp("rnn", "state", 0)), capture(model):
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(RuntimeError, match="no rule can act"),
        ):
            compiled(X).sum().backward()
        model.zero_grad()
        model.segment = torch.compiler.disable(model.segment)
        compiled(X).sum().backward()
    assert not any(weight.grad.any() for weight in model.rnn.parameters())


def test_a_graph_under_a_checkpoint_is_named():
    model = Tagger("cell")
    compiled = torch.compile(model, backend="eager")
    with pytest.warns(match="'rnn' is not captured: .* under a checkpoint"), capture(model):
        checkpoint(compiled, X, use_reentrant=False).sum().backward()


def test_a_model_is_called_compiled_only_if_it_is():
    torch.compile(lambda x: x + 1, backend="eager")(X)
    model = Tagger("cell")
    loss = model(X).sum()
    with capture(model) as grads:
        loss.backward()
    with pytest.raises(KeyError, match="the forward pass must run inside"):
        grads["rnn", "h"]


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell = nn.LSTM(2, 3), nn.GRUCell(3, 3)

    def forward(self, x):
        return self.cell(self.rnn(x)[0][-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_a_model_can_be_scripted_while_it_is_recorded(how):
    model = Scriptable()
    with capture(model) as grads:
        scripted = how(model)
        model(X).sum().backward()
    assert len(grads) == 3 and torch.allclose(scripted(X), model(X))


def test_a_scripted_module_is_named():
    net = Net(script=torch.jit.script(Scriptable()), rnn=nn.GRU(2, 3))
    with pytest.warns(match="'script' is not captured: TorchScript"), capture(net) as grads:
        (net.script(X).sum() + net.rnn(X)[0].sum()).backward()
    assert grads.keys() == [("rnn.l0", "h")]
    with pytest.raises(ValueError, match="TorchScript"):
        steer(net, clamp("script.rnn", "state", 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_cell_in_a_recorded_loop_gets_no_warning():
    model = Stepped(torch.jit.script(Elman()))
    with capture(model) as grads:
        model(batch()).sum().backward()
    assert grads.keys() == [("model.loop0", "state.state")]


def test_function_transforms_and_export_pass_through():
    model = Tagger("custom")
    expected = torch.func.grad(lambda x: model(x).sum())(X)
    with capture(model), steer(model, clamp("rnn", "all", 0)), pytest.warns(match="torch.func"):
        assert torch.equal(torch.func.grad(lambda x: model(x).sum())(X), expected)
        assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_a_model_that_is_compiled_after_its_first_step_keeps_its_sites():
    model = Bare()
    with capture(model) as grads:
        model(batch()).sum().backward()
        expected = grads["model.loop0", "state.h"]
        torch.compile(model, backend="eager")(batch()).sum().backward()
    close(grads["model.loop0", "state.h"], expected, 1e-6)


def test_the_updates_of_a_compiled_optimizer_are_counted(tmp_path):
    model, graphs = Tagger(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    with watch(model, out=tmp_path, every=1):
        for _ in range(3):
            model(X).sum().backward()
            step()
    assert graphs and open_run(tmp_path).steps()["update"].tolist() == [0, 1, 2]
