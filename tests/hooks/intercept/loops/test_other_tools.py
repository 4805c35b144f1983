"""Loops beside debuggers, coverage, torch.compile and checkpoints."""

import bdb
import linecache
import sys
from contextlib import contextmanager

import coverage
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sidecar.hooks import capture, clamp, steer
from tests.hooks import loop_models
from tests.hooks.loop_models import RECURRENT, B, D, T, build, oracle

KEY = ("model.loop0", "state.h")
SHARES_EVENTS = hasattr(sys, "monitoring")


def is_statement(line):
    """Our proxy of `forward` adds a stop at its `def`."""
    return "def forward(" not in linecache.getline(loop_models.__file__, line)


class Debugger(bdb.Bdb):
    """Steps through every line, and notes those of the models."""

    lines = 0

    def user_line(self, frame):
        is_model = frame.f_code.co_filename == loop_models.__file__
        self.lines += is_model and is_statement(frame.f_lineno)


@contextmanager
def debugging():
    debugger = Debugger()
    debugger.reset()
    sys.settrace(debugger.trace_dispatch)
    try:
        yield lambda: debugger.lines
    finally:
        sys.settrace(None)


@contextmanager
def measuring():
    measure = coverage.Coverage(data_file=None, include=[loop_models.__file__], config_file=False)
    with measure.collect():
        yield lambda: sum(map(is_statement, measure.get_data().lines(loop_models.__file__)))


def expected_of(step):
    with oracle() as expected:
        step()
    return torch.stack(expected[KEY])


@pytest.mark.parametrize("tool", [debugging, measuring])
def test_another_tool_sees_all_that_it_would_have(tool, recwarn):
    model, step = build(RECURRENT["Elman"])
    expected = expected_of(step)
    with tool() as alone:
        step()
    with tool() as beside_us, capture(model) as grads:
        step()
    assert beside_us() == alone() > 0
    if SHARES_EVENTS:
        torch.testing.assert_close(grads[KEY], expected, rtol=0, atol=1e-12)
    else:
        assert not grads.keys()
        assert any("Python 3.12" in str(warning.message) for warning in recwarn)


@pytest.mark.skipif(SHARES_EVENTS, reason="only Python 3.11 has one tracer at a time")
def test_a_rule_raises_where_a_debugger_hides_its_loop():
    model, step = build(RECURRENT["Elman"])
    rule = clamp("*", "state.h", 1.0)
    with debugging(), pytest.raises(RuntimeError, match="cannot act"), steer(model, rule):
        step()


def test_a_breakpoint_never_leaves_part_of_a_sequence(recwarn):
    model, step = build(RECURRENT["Elman"])
    expected, timesteps = expected_of(step), iter(range(T))

    def stop_half_way(*_):
        if next(timesteps) == T // 2:
            sys.settrace(lambda *_: None)

    with capture(model) as grads:
        step()
        loop_models.WATCHERS.append(stop_half_way)
        try:
            step()
        finally:
            loop_models.WATCHERS.pop()
            sys.settrace(None)
        assert not grads.keys() or torch.equal(grads[KEY], expected)
        assert bool(grads.keys()) == SHARES_EVENTS == (not recwarn)
        step()
        assert torch.equal(grads[KEY], expected)


def test_nothing_is_left_installed():
    model, step = build(RECURRENT["Elman"])
    with capture(model):
        step()
    assert sys.gettrace() is None and sys._getframe().f_trace is None
    if SHARES_EVENTS:
        assert "grad-sidecar" not in map(sys.monitoring.get_tool, range(6))


class Compilable(loop_models.Plain):
    def forward(self, x):
        h = loop_models.zeros(x)
        for row in x[:4]:
            h = torch.tanh(row @ self.W + h @ self.U)
        return h


def test_a_loop_that_was_compiled_earlier_is_named_and_a_rule_on_it_raises(fresh_compiler):
    model, step = build(Compilable)
    model.compile(backend="eager")
    plain = step()
    with pytest.warns(match="torch.compiler.disable"), capture(model) as grads:
        torch.testing.assert_close(step(), plain)
    assert not grads.keys()
    for _ in ("compiled earlier", "compiled under the rule"):
        with (
            pytest.raises(RuntimeError, match="no rule can act"),
            steer(model, clamp("*", "state.h", 1.0)),
        ):
            step()
        torch.compiler.reset()


def test_a_loop_under_a_reentrant_checkpoint_is_named_and_a_rule_on_it_raises():
    model, x = RECURRENT["Elman"](), torch.randn(T, B, D, requires_grad=True)
    with pytest.warns(match="use_reentrant=False"), capture(model):
        checkpoint(model, x, use_reentrant=True).sum().backward()
    with pytest.raises(RuntimeError, match="reentrant"), steer(model, clamp("*", "state.h", 1.0)):
        checkpoint(model, x, use_reentrant=True).sum().backward()
