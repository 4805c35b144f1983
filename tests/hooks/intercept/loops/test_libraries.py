"""The loops of transformers' Mamba and RWKV, as they are. The oracle runs an edited copy."""

import gc
import inspect
import re
from collections import defaultdict

import pytest
import torch

from sidecar.hooks import capture

transformers = pytest.importorskip("transformers")
LAYERS, T = 2, 9


def build(family, **sizes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=32, hidden_size=16, **sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).double().train()
    ids = torch.randint(1, 32, (3, T))

    def step():
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return [each.grad for each in model.parameters() if each.grad is not None]

    return model, step


def retaining(monkeypatch, module, variable):
    """Edits the function with the loop, so that it retains each value that the loop assigns."""
    source, kept = inspect.getsource(module), []
    assignment = re.compile(rf"^( {{8,}}){variable} = .*\b{variable}\b.*\n", re.M)
    edited = assignment.sub(rf"\g<0>\1KEPT.append({variable}); {variable}.retain_grad()\n", source)
    constants = compile(edited, module.__file__, "exec").co_consts
    (code,) = (each for each in constants if inspect.iscode(each) and "KEPT" in each.co_names)
    (function,) = (
        each
        for each in gc.get_referrers(vars(module))
        if inspect.isfunction(each) and each.__code__.co_name == code.co_name
    )
    monkeypatch.setitem(vars(module), "KEPT", kept)
    monkeypatch.setattr(function, "__code__", code)
    return kept


@pytest.mark.parametrize(
    ("family", "sizes", "variable", "site"),
    [
        ("Mamba", {"state_size": 4}, "ssm_state", "backbone.layers.{}.mixer.loop0"),
        ("Rwkv", {"context_length": T}, "num_state", "rwkv.blocks.{}.attention.loop0"),
        ("Rwkv", {"context_length": T}, "den_state", "rwkv.blocks.{}.attention.loop0"),
    ],
)
def test_a_state_equals_retain_grad(family, sizes, variable, site, monkeypatch):
    model, step = build(family, num_hidden_layers=LAYERS, **sizes)
    plain = step()
    with capture(model) as grads:
        assert all(map(torch.equal, step(), plain))
    assert {name for name, _ in grads.keys()} == {site.format(k) for k in range(LAYERS)}  # noqa: SIM118

    kept = retaining(monkeypatch, inspect.getmodule(type(model)), variable)
    step()
    expected = defaultdict(list)
    for k, state in enumerate(kept):
        expected[k // T].append(torch.zeros_like(state) if state.grad is None else state.grad)
    assert len(expected) == LAYERS
    for layer, rows in expected.items():
        ours = grads[site.format(layer), f"state.{variable}"]
        assert ours.any()
        torch.testing.assert_close(ours, torch.stack(rows), rtol=0, atol=1e-12, check_dtype=False)


def test_a_transformer_has_no_site_and_no_warning(recwarn):
    model, step = build("Llama", num_hidden_layers=4, intermediate_size=32, num_attention_heads=2)
    with capture(model) as grads:
        step()
    assert not grads.keys()
    assert not [warning for warning in recwarn if "grad-sidecar" in str(warning.message)]
