"""Health checks with no sidecar behind them, and the dependence test written out plainly."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from sidecar.hooks._base.options import Options
from sidecar.hooks._health.schedule import HealthPass
from sidecar.hooks._watching.watcher import Watcher
from sidecar.protocol.launch import RecordConfig


class _NoSender:
    is_explicit = True

    def accepts(self, watcher, target):
        return True

    def sender_for(self, watcher):
        return None

    named_sender = sender_for


class Check(dict):
    """The `[lags, 2]` rows of one check, by site and measure."""

    def values_of(self, site, measure):
        """NaN where no sample is present."""
        samples, values = self[site, measure].cpu().numpy().T
        return np.where(samples > 0, values, np.nan)

    def samples_of(self, site, measure):
        return self[site, measure][:, 0].cpu().numpy()

    def value(self, site, measure):
        (value,) = self.values_of(site, measure)
        return value


@contextmanager
def checked(model, may_skip=False, every=10):
    """Gives a list, to which each health check of the model is added."""
    checks, finish = [], HealthPass.finish

    def noting(self):
        if measures := finish(self):
            checks.append(Check({(each.site, each.name): each.rows for each in measures}))
            assert len(checks[-1]) == len(measures), "a measure was given twice"
        return measures

    watcher = Watcher(
        model, RecordConfig(every=every), Options.of(None, None, None, True), _NoSender()
    )
    with mock.patch.object(HealthPass, "finish", noting):
        watcher.open()
        try:
            yield checks
        finally:
            watcher.close()
    skipped = {name for check in checks for _, name in check if name.startswith("skipped")}
    assert may_skip or not skipped


def _u_centred(values):
    n = len(values)
    values = np.asarray(values, np.float64).reshape(n, -1)
    gram = (values @ values.T) * (1 - np.eye(n))
    gram = gram - (gram.sum(0) + gram.sum(1)[:, None]) / (n - 2) + gram.sum() / (n - 1) / (n - 2)
    gram *= 1 - np.eye(n)
    return gram / np.linalg.norm(gram)


def correlation(a, b):
    """Of Szekely and Rizzo (2014), on inner products."""
    return float((_u_centred(a) * _u_centred(b)).sum())


def dependence(inputs, errors, states):
    """By lag. `inputs` has a `[its timesteps, features]` for each sample, from its origin back."""
    spread = np.concatenate(inputs).std(0)
    found = []
    for lag in range(max(map(len, inputs))):
        has = [k for k, sample in enumerate(inputs) if len(sample) > lag]
        if len(has) < 4:
            found.append(np.nan)
            continue
        x, e, h = np.stack([inputs[k][lag] / spread for k in has]), errors[has], states[has]
        found.append(correlation(x, e) - correlation(x, h) * correlation(e, h))
    return np.array(found)
