"""The aggregate is what one process would have measured on the job's own gradient."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.store.entries import Item, Sealed
from sidecar.store.replay import Replay
from tests.client.fakes import make_record, measure
from tests.store.building import stored, usual

SEAL = Item(Sealed(0, "Net", 10))


def aggregate(grads, signal, world_size=None, masks=None, **options):
    items = [
        stored(
            rank,
            world_size or len(grads),
            *make_record(0, {signal: grad}, masks=masks and {signal: masks[rank]}, **options),
        )
        for rank, grad in enumerate(grads)
    ]
    return Replay([*items, SEAL]).tables()["aggregate"].to_pylist()


def assert_measures(row, elements):
    expected = measure(elements)
    slack = 1e-12 * np.nan_to_num(expected["abs_max"])
    for name, value in expected.items():
        if math.isnan(value):
            assert row[name] is None, name
        else:
            counted = name in ("count", "zeros", "nonfinite")
            assert row[name] == (value if counted else pytest.approx(value, 1e-12, slack)), name


@st.composite
def jobs(draw, same_batch):
    random = np.random.default_rng(draw(st.integers(0, 999)))
    size = draw(st.sampled_from([1e-300, 1e-38, 1.0, 1e38, 1e300]))
    grads = []
    for _ in range(draw(st.integers(1, 4))):
        shape = draw(st.integers(1, 4)), 2 if same_batch else draw(st.integers(1, 3)), 3
        grad = size * (random.standard_normal(shape) + draw(st.sampled_from([0, 1e4])))
        odd = draw(st.sampled_from([0.0, math.nan, math.inf]))
        grad[random.random(shape) < draw(st.sampled_from([0, 0.2, 1]))] = odd
        grads.append(grad)
    return grads


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(jobs(same_batch=False))
def test_samples_are_joined(grads):
    masks = [np.random.default_rng(len(grad)).random(grad.shape[:2]) < 0.8 for grad in grads]
    rows = {row["t"]: row for row in aggregate(grads, "h", masks=masks)}
    for t in range(4):
        parts = {r: g[t][masks[r][t]] for r, g in enumerate(grads) if masks[r][t : t + 1].any()}
        if not parts:
            assert t not in rows
            continue
        assert_measures(rows[t], np.concatenate(list(parts.values())) / len(grads))
        own = {rank: measure(part) for rank, part in parts.items()}
        norms = [each["l2"] for each in own.values()]
        worst = max(own, key=lambda rank: math.inf if own[rank]["nonfinite"] else own[rank]["l2"])
        expected = {"ranks": len(parts), "entering": len(parts), "worst_rank": worst}
        expected |= {"rank_l2_min": min(norms), "rank_l2_max": max(norms)}
        expected |= {"samples": sum(map(len, parts.values()))}
        expected |= {"length": max(len(grads[rank]) for rank in parts)}
        assert {name: rows[t][name] for name in expected} == expected


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(jobs(same_batch=True), st.booleans())
def test_shares_are_summed_exactly_or_left_null(grads, tensors):
    rows = aggregate(grads, "param.weight", tensors=tensors)
    assert [row["t"] for row in rows] == list(range(max(map(len, grads))))
    for row in rows:
        parts = [grad[row["t"]] for grad in grads if row["t"] < len(grad)]
        total = sum(parts) / len(grads)
        assert row["samples"] == 4 * len(parts) and row["entering"] is None
        if tensors or len(parts) == 1:
            assert_measures(row, total)
            continue
        assert [row[name] for name in ("l2", "std", "abs_max", "zeros")] == [None] * 4
        expected = measure(total)
        assert row["count"] == 6 and row["nonfinite"] in (None, expected["nonfinite"])
        if expected["nonfinite"]:
            assert row["mean"] is None
        else:
            assert row["mean"] == pytest.approx(expected["mean"], 1e-9, 0) and not row["nonfinite"]


def test_shares_that_cancel_and_shares_of_different_sizes():
    grad = np.arange(1.0, 7.0).reshape(1, 6)
    [row] = aggregate([grad, -grad], "param.w", tensors=True)
    assert (row["l2"], row["zeros"], row["rank_l2_min"]) == (0, 6, math.sqrt(91))
    [row] = aggregate([grad, grad[:, :3]], "param.w", tensors=True)
    assert (row["l2"], row["count"], row["mean"]) == (None, None, None)


def test_a_missing_rank_still_divides_by_the_world_size():
    [row] = aggregate([np.full((1, 1, 4), 8.0)], "h", world_size=4)
    assert (row["l2"], row["ranks"], row["world_size"], row["rank_l2_max"]) == (4, 1, 4, 16)


def test_neither_arrival_order_nor_neighbouring_steps_change_a_bit():
    def rows(*places):
        items = [usual(rank, 3, step) for rank, step in places]
        return Replay([*items, SEAL]).tables()["aggregate"].to_pylist()

    together = rows((2, 0), (1, 1), (0, 0), (1, 0))
    assert together == rows((0, 0), (1, 0), (2, 0)) + rows((1, 1))
