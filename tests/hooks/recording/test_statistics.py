"""The reduction against exact arithmetic in Python."""

import math
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar import native
from sidecar.hooks._recording import statistics
from sidecar.hooks._signals.blocks import SignalBlock
from sidecar.protocol.record import COLUMNS

EXTENSION = native.STATISTICS
needs_c = pytest.mark.skipif(EXTENSION is None, reason="the C extension is not built")
WAYS = [
    pytest.param("C", marks=needs_c),
    pytest.param("C baseline", marks=needs_c),
    "torch on the host",
    "torch on a device",
]


@pytest.fixture(autouse=True, scope="module", params=WAYS)
def way(request):
    """Runs every test through each of the ways to get the statistics."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_CPU_ELEMENTS", 10)
        if request.param == "C baseline":
            baseline = SimpleNamespace(summarize=lambda *args: EXTENSION.summarize(*args, True))
            patch.setattr(native, "STATISTICS", baseline)
        elif request.param == "torch on the host":
            patch.setattr(native, "STATISTICS", None)
        elif request.param == "torch on a device":
            patch.setattr(statistics, "readable", lambda tensor: False)
        yield request.param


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


def check(row, present, size=1.0):
    expected = exact(present)
    for column in ("l2", "mean", "std", "abs_max"):
        value = pytest.approx(expected.pop(column), rel=1e-8, abs=size * 1e-14, nan_ok=True)
        assert row[column] == value, column
    worst, found = expected.pop("worst_sample"), row["worst_sample"]
    if found != worst:  # rounding may decide between equal norms
        assert math.hypot(*present[found]) == pytest.approx(math.hypot(*present[worst]), 1e-14, 0)
    assert {column: row[column] for column in expected} == expected


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1e-44, 1e-38, 1e-30, 1e-23, 1.0, 1e19, 1e30, 5e37]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    features=st.sampled_from([1, 5, 16, 37]),
    planted=st.lists(st.sampled_from([0.0, math.inf, -math.inf, math.nan]), max_size=3),
    masked=st.booleans(),
    offset=st.sampled_from([0, 0, 1e5]),
)
def test_every_column(device, seed, size, dtype, features, planted, masked, offset):
    torch.manual_seed(seed)
    values = torch.randn(3, 4, features, dtype=torch.float64)
    values = ((values + offset) / (1 + offset) * size).to(dtype)
    places = torch.randperm(values.numel())[: len(planted)]
    values.view(-1)[places] = torch.tensor(planted, dtype=dtype)
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]).bool() if masked else None
    values = values if mask is None else values.masked_fill(~mask[..., None], 0)
    rows = summary(values.to(device), None if mask is None else mask.to(device))
    for t, row in enumerate(rows):
        present = {b: values[t, b].tolist() for b in range(4) if mask is None or mask[t, b]}
        check(row, present, size)


@pytest.mark.parametrize("size", [2.0**-1070, 1e-300, 1e300])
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


LAYOUTS = {
    "transposed": lambda: torch.randn(19, 3, 2).permute(2, 1, 0),
    "every other": lambda: torch.randn(4, 6, 41)[::2, 1::2, 1::2],
    "padded rows": lambda: torch.randn(2, 3, 48)[:, :, 1:36],
    "expanded": lambda: torch.randn(1, 3, 1).expand(2, 3, 20),
    "long": lambda: torch.randn(1, 2, 2100).relu(),
    "long and strided": lambda: torch.randn(1, 2100, 2).transpose(1, 2),
    "no features": lambda: torch.randn(2, 3),
    "images": lambda: torch.randn(2, 3, 4, 5).transpose(2, 3),
    "float16": lambda: torch.randn(2, 3, 20).half(),
    "float64": lambda: torch.randn(2, 20, 3).double().transpose(1, 2),
    "conjugate": lambda: torch.randn(2, 3, 9, dtype=torch.complex64).conj(),
    "lazily negated": lambda: torch.randn(2, 3, 9, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_type(layout):
    values = LAYOUTS[layout]()
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    for t, row in enumerate(summary(values, state=values)):
        check(row, {b: sample.flatten().tolist() for b, sample in enumerate(real[t])})
        assert row["forward_nonfinite"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_forward_values_that_are_strided_huge_or_not_finite(dtype):
    state = torch.full((2, 2100, 3), 3e38, dtype=dtype).transpose(1, 2)
    state[1, 1, 2099], state[1, 2, :2] = math.nan, -math.inf
    rows = summary(torch.ones(2, 3, 1), state=state, entering=torch.tensor([3, 0]))
    assert [(row["forward_nonfinite"], row["entering"]) for row in rows] == [(0, 3), (3, 0)]
    assert rows[1]["forward_sample"] == 1


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0), (2, 3, 0, 4)], ids=str)
def test_an_empty_block(shape):
    values = torch.ones(shape)
    rows = summary(values, state=values, changed=values > 0)
    assert len(rows) == shape[0]
    for row in rows:
        assert row.pop("samples") == shape[1]
        zero = {"count", "l2", "zeros", "nonfinite", "clipped", "forward_nonfinite"}
        assert all(row[column] == 0 for column in zero)
        assert all(math.isnan(row[column]) for column in row.keys() - zero)


def test_a_timestep_with_no_sample_and_a_share_with_a_mask():
    mask = torch.tensor([[False, False], [False, True]])
    values = torch.tensor([[[0.0, 0], [0, 0]], [[0, 0], [3, -4]]])
    nobody, one = summary(values, mask)
    assert [nobody[column] for column in ("samples", "count", "l2", "zeros")] == [0, 0, 0, 0]
    assert all(math.isnan(nobody[column]) for column in ("mean", "std", "abs_max"))
    check(one, {1: [3, -4]})
    share = summary(values, mask, signal="param.weight")[1]
    assert [share[column] for column in ("samples", "count", "l2", "zeros")] == [1, 4, 5, 2]
