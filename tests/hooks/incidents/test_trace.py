"""`trace` names the operation that made the NaN which mattered, and changes nothing."""

import inspect
from contextlib import ExitStack, contextmanager

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import reproduce, watch
from sidecar.readers import open_run
from sidecar.terms.errors import UsageError

BAD = 3


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.sign()  # function

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.scale, None


class Net(nn.Module):
    """`k` is 0 in the bad step, and 1 in the others."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.rnn, self.drop = fault, nn.LSTM(2, 4), nn.Dropout(0.1)

    def forward(self, x, k):
        fault = self.fault
        harmless = torch.zeros(4).log()
        if fault in ("model", "skipped"):
            x = x * k / k  # model skipped
        if fault == "in place":
            x = x.clone()
            x[0].mul_(k).log_()  # in place
        h = self.drop(self.rnn(x)[0])
        mask = torch.tensor([not k and fault == "all masked"] * 2 + [True] * 2)
        scores = (h + harmless.exp()).masked_fill(mask, -torch.inf)
        h = h * scores.softmax(-1)  # all masked
        if fault == "backward":
            h = (h.square() * k + k).sqrt()  # backward
        if fault == "checkpoint":
            h = checkpoint(lambda h: (h * 0 + k).sqrt(), h, use_reentrant=False)  # checkpoint
        if fault == "where":
            roots = (h.abs() + 2 * k - 1).sqrt()  # where
            h = torch.where(roots.isnan(), h, roots)
        return Sign.apply(h, k) if fault == "function" else h


def train(model, steps=BAD + 2):
    torch.manual_seed(1)
    optimizer, fault = torch.optim.SGD(model.parameters(), 0.1), model.fault
    for step in range(steps):
        k, x = float(step != BAD), torch.rand(5, 3, 2) + 0.1
        if fault == "preprocessing":
            x = (x * k).log()  # preprocessing
        if fault == "data" and not k:
            x = torch.tensor([[[torch.nan, 0.0]] * 3] * 5)
        output = model(x, k)
        loss = (output - x[..., :1]).square().mean()
        if fault == "loss":
            loss = loss * k / k  # loss
        if fault == "skipped" and loss.isnan():
            break
        optimizer.zero_grad()
        loss.backward()
        if k:
            optimizer.step()


OPERATIONS = {
    "preprocessing": ("log", "forward"),
    "model": ("div", "forward"),
    "skipped": ("div", "forward"),
    "in place": ("log", "forward"),
    "all masked": ("softmax", "forward"),
    "loss": ("div", "forward"),
    "backward": ("sqrt", "backward"),
    "checkpoint": ("sqrt", "backward"),
    "where": ("sqrt", "forward"),
    "function": ("SignBackward", "backward"),
}


def made(fault):
    torch.manual_seed(0)
    return Net(fault)


def line_of(fault):
    lines = inspect.getsource(inspect.getmodule(train)).splitlines()
    return next(n for n, line in enumerate(lines, 1) if fault in line.partition("  # ")[2])


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    out, models = tmp_path_factory.mktemp("trace"), {}
    with ExitStack() as handles:
        handles.enter_context(watch(nn.GRU(1, 1), out=out, name="keeps the sidecar"))
        for fault in (*OPERATIONS, "data"):
            models[fault] = made(fault)
            with watch(models[fault], out=out, name=fault, trace=BAD, incidents="save"):
                train(models[fault])
        with watch(model := made("model"), out=out, name="too early", trace=(0, BAD - 1)):
            train(model)
            assert not _get_current_function_mode_stack()
    assert not _get_current_function_mode_stack()
    return open_run(out), models


def finding_of(run, name):
    diagnosis = run.diagnose(model=name)
    return diagnosis.first_nonfinite, next(x for x in diagnosis.findings if x.code == "nonfinite")


@pytest.mark.parametrize("fault", OPERATIONS)
def test_the_operation_and_its_line_are_named_and_training_is_unchanged(traced, fault):
    nan, finding = finding_of(traced[0], fault)
    operation = nan.operation
    assert (nan.step, operation.name, operation.phase) == (BAD, *OPERATIONS[fault])
    assert (operation.path, operation.line) == (__file__, line_of(fault))
    assert f"{__file__}:{operation.line}" in finding.text and "--trace" not in finding.fix
    train(twin := made(fault))
    assert all(map(torch.equal, twin.parameters(), traced[1][fault].parameters()))


def test_a_nan_in_the_data_is_no_operations(traced):
    nan, finding = finding_of(traced[0], "data")
    assert nan.operation is None and "no operation" in finding.text and "--trace" not in finding.fix


def test_a_step_that_was_not_traced_gets_the_command(traced):
    nan, finding = finding_of(traced[0], "too early")
    assert nan.operation is None and f"sidecar run --trace {BAD} -- " in finding.fix


@pytest.mark.parametrize("fault", ["model", "backward"])
def test_reproduce_names_it_too(traced, fault, capsys):
    run = traced[0]
    grads = reproduce(run.path / run.incidents(model=fault).file[0], made(fault))
    assert grads.operation == finding_of(run, fault)[0].operation
    assert f"{__file__}:{line_of(fault)}" in capsys.readouterr().err


def test_a_saved_incident_holds_the_targets(traced):
    run = traced[0]
    saved = safetensors.torch.load_file(run.path / run.incidents(model="backward").file[0])
    assert torch.equal(saved["call.0.target.0"], saved["call.0.input.0"][..., :1])


def test_the_scripts_own_modes_still_nest(tmp_path):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    @contextmanager
    def default_device():
        torch.set_default_device("cpu")
        yield
        torch.set_default_device(None)

    model = made("none")
    with watch(model, out=tmp_path, trace=(3, 4), incidents="save"):
        for mode in (Passing(), torch.device("cpu"), default_device(), Passing()):
            with mode:
                train(model, steps=2)
            assert all("sidecar" in type(x).__module__ for x in _get_current_function_mode_stack())
    assert not _get_current_function_mode_stack()


@pytest.mark.parametrize("trace", [-1, (5, 2), "a", 1.5, (1, 2, 3), True])
def test_a_bad_range_is_refused(trace):
    with pytest.raises(UsageError, match="trace"):
        watch(made("none"), out="unused", trace=trace)
