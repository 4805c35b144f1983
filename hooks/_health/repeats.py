"""Whether a check sees the same samples as those before it.

A correlation that arose by chance then comes back at every check, and must count only once.
"""

from collections import deque

import torch
from torch import Tensor

from .._base.devices import send
from .trajectory import MOST_LAGS, fixed_random

_CHECKS_KEPT, _WIDTH = 10, 32
_SAME = 0.9  # a cosine. It leaves room for dropout, and for an embedding that is learning


class SeenSamples:
    """A few numbers for each sample of a site's latest checks. They never leave the rank."""

    def __init__(self) -> None:
        self._earlier: deque[Tensor] = deque(maxlen=_CHECKS_KEPT)

    def share_repeated(self, inputs: Tensor, present: Tensor) -> Tensor | None:
        """The share of these samples that an earlier check had, as a mean over those checks.

        `inputs` is `[lags, samples, features]`. Samples that also have a twin in their own batch
        do not count: there are few kinds of input, and each is still drawn anew.
        """
        marks = _fingerprints(inputs, present)
        earlier = [each for each in self._earlier if each.device == marks.device]
        self._earlier.append(marks)
        if not earlier:
            return None
        is_unique = (marks @ marks.T > _SAME).sum(1) == 1
        repeats = (marks @ torch.cat(earlier).T > _SAME).sum(1).clamp_max(len(earlier))
        return (repeats * is_unique).sum() / (len(earlier) * len(marks))


def _fingerprints(inputs: Tensor, present: Tensor) -> Tensor:
    """A random projection of each sample to unit length, less what all its timesteps share."""
    lags, _, width = inputs.shape
    weights = present[..., None].to(torch.float32)
    inputs = inputs.nan_to_num(0.0, 0.0, 0.0).mul_(weights)
    mean = inputs.sum(0) / weights.sum(0).clamp_min(1)
    inputs = inputs.addcmul_(mean, weights, value=-1)
    by_lag = send(fixed_random(MOST_LAGS, _WIDTH)[:lags], torch.float32, inputs.device)
    by_feature = send(fixed_random(width, _WIDTH), torch.float32, inputs.device)
    marks = (torch.tensordot(inputs, by_lag, ([0], [0])) * by_feature).sum(1)
    return torch.nn.functional.normalize(marks, dim=1, eps=1e-30)
