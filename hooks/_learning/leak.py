"""Detects leaked targets: each timestep's target equals its input, as when a shift is missing."""

from typing import Literal

import numpy as np

from .baseline import Array

_FEWEST = 16  # targets, for a match to be no accident
_MOST = 512  # positions whose gradients are compared
_ALIKE = 0.15


def tokens_leak(targets: Array, counts: Array, tokens: Array, grads: Array) -> bool:
    """Whether the targets equal the input tokens. `counts` is zero for ignored targets.

    An autoencoder's targets also equal its input, so the embedding's `grads` are tested too. With a
    real leak, each position's error flows straight to its own input, which makes the gradients
    similar at all positions of the same token.
    """
    targets, counts = targets.ravel(), counts.ravel() != 0
    if tokens.size != targets.size or counts.sum() < _FEWEST:
        return False
    positions = np.arange(tokens.size).reshape(tokens.shape)
    for order in (positions.ravel(), positions.T.ravel()):
        chosen = order[counts]
        if np.array_equal(tokens.ravel()[chosen], targets[counts]):
            rows, symbols = grads.reshape(tokens.size, -1)[chosen[:_MOST]], targets[counts][:_MOST]
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
            cosines, is_same = rows @ rows.T, symbols[:, None] == symbols
            same, other = cosines[is_same & ~np.eye(len(rows), dtype=bool)], cosines[~is_same]
            return bool(same.size and other.size and same.mean() - other.mean() > _ALIKE)
    return False


def values_leak(targets: Array, x: Array, is_classes: bool) -> Literal["values", "last"] | None:
    """Whether the targets are a recurrent layer's input `x`, `[timesteps, samples, features]`.

    They may be any one feature of it, at every timestep or at the last, or its one-hot classes.
    """
    timesteps, samples, _ = x.shape
    if is_classes:
        if not (np.isin(x, (0, 1)).all() and (x.sum(2) == 1).all()):
            return None
        x = x.argmax(2)[..., None]
    layouts: list[tuple[Literal["values", "last"], Array]] = [
        ("values", x.reshape(timesteps * samples, -1)),
        ("values", x.swapaxes(0, 1).reshape(timesteps * samples, -1)),
        ("last", x[-1]),
    ]
    for where, features in layouts:
        if len(features) >= _FEWEST and targets.size % len(features) == 0:
            column = targets.reshape(len(features), -1)[:, :1]
            is_equal = np.abs(features - column).max(0) <= 1e-5 * np.ptp(column)
            if len(np.unique(column)) > 3 and is_equal.any():
                return where
    return None
