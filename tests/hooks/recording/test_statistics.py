"""The reduction against exact arithmetic in Python."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.hooks._recording import statistics
from sidecar.hooks._signals.blocks import SignalBlock
from sidecar.protocol.record import COLUMNS


def summary(values, mask=None, scale=None, signal="h", **more):
    block = SignalBlock(None, signal, None, 0, values, values.shape[1], mask, **more)
    rows = statistics.summarize(block, scale).tolist()
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def root(fraction):
    unit = Fraction(2) ** (
        (fraction.numerator.bit_length() - fraction.denominator.bit_length()) // 2
    )
    return math.sqrt(fraction / unit**2) * float(unit)


def exact(samples):
    """`samples` maps the number of each present sample to its values."""
    every = [x for values in samples.values() for x in values]
    finite = [Fraction(x) for x in every if math.isfinite(x)]
    mean = sum(finite) / len(finite) if finite else math.nan
    norms = {
        b: sum(Fraction(x) ** 2 for x in xs) if all(map(math.isfinite, xs)) else math.inf
        for b, xs in samples.items()
    }
    return {
        "samples": len(samples),
        "count": len(every),
        "l2": root(sum((x * x for x in finite), Fraction(0))),
        "mean": float(mean),
        "std": root(sum((x - mean) ** 2 for x in finite) / len(finite)) if finite else math.nan,
        "abs_max": float(max(map(abs, finite), default=math.nan)),
        "zeros": every.count(0),
        "nonfinite": len(every) - len(finite),
        "worst_sample": max(norms, key=norms.get),
    }


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1e-38, 1e-30, 1e-23, 1.0, 1e19, 1e30, 5e37]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    planted=st.lists(st.sampled_from([0.0, math.inf, -math.inf, math.nan]), max_size=3),
    masked=st.booleans(),
    offset=st.sampled_from([0, 0, 1e5]),
    readable=st.booleans(),
)
def test_every_column(device, seed, size, dtype, planted, masked, offset, readable):
    torch.manual_seed(seed)
    values = ((torch.randn(3, 4, 5, dtype=torch.float64) + offset) / (1 + offset) * size).to(dtype)
    values.view(-1)[torch.randperm(60)[: len(planted)]] = torch.tensor(planted, dtype=dtype)
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]).bool() if masked else None
    values = values if mask is None else values.masked_fill(~mask[..., None], 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_CPU_ELEMENTS", 10)
        if not readable:
            patch.setattr(statistics, "readable", lambda tensor: False)
        rows = summary(values.to(device), None if mask is None else mask.to(device))
    for t, row in enumerate(rows):
        present = {b: values[t, b].tolist() for b in range(4) if mask is None or mask[t, b]}
        for column, value in exact(present).items():
            assert row[column] == pytest.approx(value, rel=1e-8, abs=size * 1e-14, nan_ok=True)


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_float64_gradients_whose_squares_do_not_fit(size):
    (row,) = summary(torch.tensor([[[3.0, 4.0]]], dtype=torch.float64) * size)
    assert (row["l2"], row["std"]) == pytest.approx((5 * size, 0.5 * size), rel=1e-12, abs=0)


def test_a_row_with_nothing_finite_has_a_norm_and_no_mean():
    (row,) = summary(torch.full((1, 2, 2), math.nan))
    assert row["l2"] == 0 and row["nonfinite"] == 4 and row["worst_sample"] == 0
    assert all(math.isnan(row[column]) for column in ("mean", "std", "abs_max"))


def test_the_scale_is_divided_out_beyond_the_range_of_float32():
    (row,) = summary(torch.full((1, 1, 4), 2.0**-140), scale=torch.tensor(2.0**16))
    assert (row["l2"], row["mean"], row["std"], row["count"]) == (2.0**-155, 2.0**-156, 0, 4)


def test_forward_values_rules_and_shares():
    state = torch.zeros(2, 3, 2)
    state[1, 1:, 0] = math.inf
    rows = summary(torch.ones(2, 3, 2), state=state, changed=state > 0)
    assert [(row["forward_nonfinite"], row["clipped"]) for row in rows] == [(0, 0), (2, 2)]
    assert math.isnan(rows[0]["forward_sample"]) and rows[1]["forward_sample"] == 1
    (share,) = summary(torch.ones(1, 3, 2), signal="param.weight")
    assert share["count"] == 6 and math.isnan(share["worst_sample"])
