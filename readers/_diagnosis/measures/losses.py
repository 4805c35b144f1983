"""A model's loss and gradient norm over training, in a bounded number of points."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sidecar.readers._data.select import Where
from sidecar.readers._data.series import Floats
from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import AttemptSteps, pack_steps

_POINTS = 1000
_MOST_INCIDENTS = 200


@dataclass(frozen=True)
class Losses:
    """Each point pools all ranks over `stride` steps, and leaves out what is not finite."""

    attempt_steps: AttemptSteps
    """The first step of each point."""
    loss: Floats
    """The mean."""
    grad_norm: Floats
    """The greatest, so that no spike is lost."""
    is_spoilt: NDArray[np.bool_]
    """True where a loss was not finite, whether or not that incident was stored."""
    stride: int
    incidents: dict[int, str]
    """The kind of each of the first incidents, by attempt_step."""


def read_losses(source: Source, where: Where) -> Losses | None:
    """Reads the `metrics` of the one model that `where` chooses. None if it has none."""
    stride, sums = 1, None
    for batch in source.scan("metrics", where, ["attempt", "step", "loss", "grad_norm"]):
        rows = batch.to_pandas()[["loss", "grad_norm"]].astype(float)
        rows = rows.where(np.isfinite(rows))
        is_spoilt = rows["loss"].isna() & batch["loss"].is_valid().to_numpy(zero_copy_only=False)
        rows = rows.assign(attempt_step=pack_steps(batch), count=rows["loss"].notna().astype(int))
        rows["is_spoilt"] = is_spoilt
        sums = _pool(pd.concat([sums, rows]), stride)
        while len(sums) > _POINTS:
            stride *= 2
            sums = _pool(sums, stride)
    if sums is None:
        return None
    loss = sums["loss"] / sums["count"].replace(0, np.nan)
    columns = sums["attempt_step"].to_numpy(), loss.to_numpy(), sums["grad_norm"].to_numpy()
    return Losses(
        *columns, sums["is_spoilt"].to_numpy(bool), stride, _read_incidents(source, where)
    )


def _pool(rows: pd.DataFrame, stride: int) -> pd.DataFrame:
    ways = {
        "attempt_step": "min",
        "loss": "sum",
        "count": "sum",
        "grad_norm": "max",
        "is_spoilt": "max",
    }
    return rows.groupby(rows["attempt_step"].to_numpy() // stride).agg(ways)


def _read_incidents(source: Source, where: Where) -> dict[int, str]:
    kinds: dict[int, str] = {}
    for batch in source.scan("incidents", where, ["attempt", "step", "kind"]):
        kinds.update(zip(pack_steps(batch).tolist(), batch["kind"].to_pylist(), strict=True))
        kinds = dict(sorted(kinds.items())[:_MOST_INCIDENTS])
    return kinds
