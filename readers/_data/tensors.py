"""Rows of the `tensors` table, put back together as `[T, B, ...]` arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import stored_steps
from sidecar.terms.errors import UsageError
from sidecar.terms.reasons import StepStatus
from sidecar.terms.signals import Group, group_of, is_gradient, is_share
from sidecar.terms.words import shortlist

_KEYS = ["attempt", "model", "rank", "site", "signal", "sequence"]
_LAYOUT = ["rank", "t", "length", "batch", "sample_index"]


@dataclass(frozen=True)
class TensorQuery:
    """The arguments of `Run.tensor` and `Run.mask`."""

    site: str
    signal: str | None
    step: int
    rank: int | None
    sequence: int | None
    model: str | None
    attempt: int | None


def tensor(source: Source, query: TensorQuery) -> NDArray[Any]:
    """One rank's gradient or the whole job's, as `Run.tensor` describes it."""
    where, world_size = _resolve(source, query)
    rows = source.read("tensors", where, [*_LAYOUT, "shape", "values", "values64"])
    dtype = np.float64 if rows["values64"].null_count < rows.num_rows else np.float32
    length = pc.max(rows["length"]).as_py()
    share = is_share(query.signal or "")
    shapes = {tuple(shape[0 if share else 1 :]) for shape in rows["shape"].to_pylist()}
    if len(shapes) > 1:
        raise UsageError(
            f"{query.signal!r} of {query.site!r} changes shape ({shortlist(sorted(shapes))}), "
            "so it is no single array. Pass rank=, or read the rows of the `tensors` folder"
        )
    (shape,) = shapes
    total: NDArray[Any]
    if share:
        total = np.zeros((length, *shape), np.float64 if world_size > 1 else dtype)
        for t, values in zip(rows["t"].to_pylist(), _values(rows), strict=True):
            total[t] += values.reshape(shape)
    else:
        batch, places = _places(rows)
        total = np.zeros((length, batch, *shape), dtype)
        for (t, samples), values in zip(places, _values(rows), strict=True):
            total[t, samples] = values.reshape(len(samples), *shape)
    if is_gradient(query.signal or ""):
        total /= world_size
    return total.astype(dtype, copy=False)


def mask(source: Source, query: TensorQuery) -> NDArray[np.bool_]:
    """`[T, B]`, true where a sample has a gradient."""
    if is_share(query.signal or ""):
        raise UsageError("a parameter share is summed over samples, so it has no mask")
    where, _ = _resolve(source, query)
    rows = source.read("tensors", where, _LAYOUT)
    batch, places = _places(rows)
    present = np.zeros((pc.max(rows["length"]).as_py(), batch), bool)
    for t, samples in places:
        present[t, samples] = True
    return present


def _values(rows: pa.Table) -> Iterator[NDArray[Any]]:
    """Each row's values, flat, from whichever of the two columns holds them."""
    for single, double in zip(rows["values"], rows["values64"], strict=True):
        yield (double if double.is_valid else single).values.to_numpy()


def _places(rows: pa.Table) -> tuple[int, list[tuple[int, list[int]]]]:
    """The size of the ranks' batches joined, and each row's timestep and samples in it."""
    ranks = rows["rank"].to_pylist()
    sizes: dict[int, int] = {}
    for rank, size in zip(ranks, rows["batch"].to_pylist(), strict=True):
        sizes[rank] = max(size, sizes.get(rank, 0))
    starts, batch = {}, 0
    for rank in sorted(sizes):
        starts[rank], batch = batch, batch + sizes[rank]
    layout = zip(ranks, rows["t"].to_pylist(), rows["sample_index"].to_pylist(), strict=True)
    return batch, [(t, [starts[rank] + i for i in samples]) for rank, t, samples in layout]


def _resolve(source: Source, query: TensorQuery) -> tuple[Where, int]:
    """The filter for exactly the requested rows, and the number to divide them by."""
    for name in ("step", "rank", "sequence", "attempt"):
        value = getattr(query, name)
        if not isinstance(value, int | np.integer) and (value is not None or name == "step"):
            raise TypeError(f"{name} takes one integer here, not {value!r}")
    at_step = select(step=query.step, model=query.model, attempt=query.attempt)
    keys = source.read("tensors", at_step, _KEYS).to_pandas().drop_duplicates()
    if keys.empty:
        raise UsageError(_why_none(source, query))

    def narrow(column: str, value: object) -> None:
        nonlocal keys
        if value is None:
            return
        if not (keys[column] == value).any():
            raise UsageError(
                f"step {query.step} has no tensor for {column} {value!r}. "
                f"It has {shortlist(keys[column].unique())}"
            )
        keys = keys[keys[column] == value]

    def only(column: str) -> Any:
        if keys[column].nunique() > 1:
            raise UsageError(
                f"site {query.site!r} has more than one {column} at step {query.step}: "
                f"{shortlist(sorted(keys[column].unique()))}. Choose one with {column}="
            )
        return keys[column].iloc[0]

    narrow("site", query.site)
    model = only("model")
    attempt = int(keys["attempt"].max())
    narrow("attempt", attempt)
    narrow("signal", query.signal)
    narrow("rank", query.rank)
    narrow("sequence", query.sequence)
    signals = [query.signal] if query.signal else _positional(list(keys["signal"].unique()))
    record = select(step=query.step, model=model, attempt=attempt, rank=query.rank)
    where = record | select(site=query.site, signal=signals, sequence=only("sequence"), exact=True)
    if query.rank is not None:
        return where, 1
    return where, _world_size(source, record, query)


def _positional(signals: list[str]) -> list[str]:
    """The signals that say best which samples are present at each position."""
    by_position = Group.STATE, Group.GATES, Group.INPUTS, Group.VALUES
    for group in (*by_position, Group.REACH, Group.INFLUENCE):
        if found := [signal for signal in signals if group_of(signal) == group]:
            return found
    raise UsageError("only parameter shares were recorded at this site, and they have no mask")


def _world_size(source: Source, record: Where, query: TensorQuery) -> int:
    """The world size at a step. Raises UsageError unless every rank stored that step."""
    steps = source.read("steps", record, ["rank", "world_size", "status"]).to_pandas()
    world_size = int(steps["world_size"].max())
    stored = set(steps["rank"][steps["status"] == StepStatus.STORED])
    if len(stored) < world_size:
        # The ranks of a subgroup need not begin at 0.
        ranks = source.distinct("steps", "rank", {"model": record["model"]})
        known = sorted(ranks) if len(ranks) == world_size else range(world_size)
        missing = [rank for rank in known if rank not in stored]
        raise UsageError(
            f"the whole job's tensor needs every rank, and step {query.step} lacks rank "
            f"{shortlist(missing)}. Pass rank= for one of {shortlist(sorted(stored))}"
        )
    return world_size


def _why_none(source: Source, query: TensorQuery) -> str:
    """Explains why the requested step has no tensors."""
    where = select(model=query.model, attempt=query.attempt)
    source.check_names("steps", where)
    if source.is_empty("tensors", {}):
        return "this run holds no tensors. Record with `sidecar run --tensors` or tensors=True"
    stored = stored_steps(source, where)
    nearest = sorted(stored[np.argsort(np.abs(stored - query.step), kind="stable")[:6]])
    if not nearest:
        return "every step of that model and attempt was dropped"
    return f"step {query.step} has no tensors. The nearest stored steps are {shortlist(nearest)}"
