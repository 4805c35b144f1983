"""The methods of `Run` that return full gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidecar.readers._data import tensors
from sidecar.readers._run.base import RunBase


class GradientMethods(RunBase):
    """Reads the `tensors` table as arrays."""

    def tensor(
        self,
        site: str,
        signal: str,
        *,
        step: int,
        rank: int | None = None,
        sequence: int | None = None,
        model: str | None = None,
        attempt: int | None = None,
    ) -> NDArray[Any]:
        """A full gradient, `[T, B, ...]` or a parameter's `[T, ...]`, zero where absent.

        Without `rank` it is the whole job's: each rank's is divided by the world size, then joined
        along the batch or, for a parameter, summed. Without `attempt` it comes from the latest
        attempt that holds the step.
        """
        query = tensors.TensorQuery(site, signal, step, rank, sequence, model, attempt)
        return tensors.tensor(self._source, query)

    def mask(
        self,
        site: str,
        signal: str | None = None,
        *,
        step: int,
        rank: int | None = None,
        sequence: int | None = None,
        model: str | None = None,
        attempt: int | None = None,
    ) -> NDArray[np.bool_]:
        """`[T, B]`, true where `tensor` holds a gradient and not padding."""
        query = tensors.TensorQuery(site, signal, step, rank, sequence, model, attempt)
        return tensors.mask(self._source, query)
