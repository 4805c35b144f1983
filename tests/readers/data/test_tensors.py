import numpy as np
import pytest

from sidecar.readers import open_run
from tests.readers.synthetic import Builder, Signal, decaying

RANDOM = np.random.default_rng(0)
LENGTHS = [[5, 2, 4], [3, 1]]
MASKS = [np.arange(max(lengths))[:, None] < lengths for lengths in LENGTHS]
GRADS = [RANDOM.normal(size=(*mask.shape, 2, 3)) * mask[..., None, None] for mask in MASKS]
SHARES = [RANDOM.normal(size=(len(mask), 4, 2)) for mask in MASKS]


def build(path, dtype):
    with Builder(path, world_size=2, tensors=True) as run:
        for rank in (1, 0):
            grad, mask = GRADS[rank].astype(dtype), MASKS[rank]
            signals = [
                Signal("rnn", "h", grad, mask),
                Signal("rnn", "reach.h", grad[::-1].copy(), mask[::-1].copy()),
                Signal("rnn", "param.weight", SHARES[rank].astype(dtype)),
                *(Signal("twice", "h", grad * (1 + n), mask, sequence=n) for n in (0, 1)),
            ]
            run.record(10, *signals, rank=rank)
        run.record(20, Signal("rnn", "h", GRADS[0].astype(dtype), MASKS[0]))
        run.drop(20, rank=1)
    return open_run(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return build(tmp_path_factory.mktemp("run"), np.float64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_ranks_tensor_comes_back_exactly(tmp_path, dtype):
    run = build(tmp_path, dtype)
    for rank in (0, 1):
        for signal, expected in (("h", GRADS), ("param.weight", SHARES)):
            found = run.tensor("rnn", signal, step=10, rank=rank)
            np.testing.assert_array_equal(found, expected[rank].astype(dtype), strict=True)
        np.testing.assert_array_equal(run.mask("rnn", step=10, rank=rank), MASKS[rank])
    assert run.tensor("rnn", "param.weight", step=10).dtype == dtype


def test_the_jobs_tensor_joins_samples_and_sums_shares(run):
    joined, present, summed = np.zeros((5, 5, 2, 3)), np.zeros((5, 5), bool), SHARES[0].copy()
    joined[:, :3], joined[:3, 3:] = GRADS
    present[:, :3], present[:3, 3:] = MASKS
    summed[:3] += SHARES[1]
    np.testing.assert_array_equal(run.tensor("rnn", "h", step=10), joined / 2)
    np.testing.assert_array_equal(run.mask("rnn", "h", step=10), present)
    np.testing.assert_array_equal(run.tensor("rnn", "param.weight", step=10), summed / 2)


@pytest.mark.parametrize("signal", ["h", "param.weight"])
def test_the_jobs_tensor_has_the_aggregates_norm(run, signal):
    norms = np.linalg.norm(run.tensor("rnn", signal, step=10).reshape(5, -1), axis=1)
    np.testing.assert_allclose(norms, run.aggregate("rnn", signal, steps=10).sort_values("t").l2)


def test_a_sequence_is_chosen_by_number(run):
    found = run.tensor("twice", "h", step=10, rank=0, sequence=1)
    np.testing.assert_array_equal(found, 2 * GRADS[0])


def test_the_latest_attempt_is_the_default_and_a_model_is_never_guessed(tmp_path):
    with Builder(tmp_path, tensors=True) as builder:
        for value, (model, attempt) in enumerate([("A", 0), ("A", 1), ("B", 0)]):
            signal = Signal("rnn", "h", np.full((1, 1, 1), float(value)))
            builder.record(0, signal, model=model, attempt=attempt)
    run = open_run(tmp_path)
    assert run.tensor("rnn", "h", step=0, model="A").item() == 1
    assert run.tensor("rnn", "h", step=0, model="A", attempt=0).item() == 0
    assert run.tensor("rnn", "h", step=0, model="B").item() == 2
    with pytest.raises(ValueError, match=r"A, B\. Choose one with model="):
        run.tensor("rnn", "h", step=0)


@pytest.mark.parametrize(
    ("site", "signal", "arguments", "message"),
    [
        ("rnn", "h", {"step": 11}, "nearest stored steps are 10, 20"),
        ("rnn", "h", {"step": 20}, "lacks rank 1. Pass rank= for one of 0"),
        ("rnn", "h", {"step": 20, "rank": 1}, "no tensor for rank 1. It has 0"),
        ("gru", "h", {"step": 10}, "site 'gru'. It has rnn, twice"),
        ("rnn", "c", {"step": 10}, "signal 'c'. It has h, reach.h, param.weight"),
        ("twice", "h", {"step": 10}, "0, 1. Choose one with sequence="),
        ("rnn", "h", {"step": 10, "model": "Gan"}, "no model 'Gan'. It has Net"),
    ],
)
def test_a_tensor_that_is_not_there_says_what_is(run, site, signal, arguments, message):
    with pytest.raises(ValueError, match=message):
        run.tensor(site, signal, **arguments)


def test_a_run_without_tensors_names_the_flag(tmp_path):
    with Builder(tmp_path) as builder:
        builder.record(0, Signal("rnn", "h", decaying(0.9)))
    with pytest.raises(ValueError, match="--tensors"):
        open_run(tmp_path).tensor("rnn", "h", step=0)
