"""A run in MLflow: at MLFLOW_TRACKING_URI, or else in a SQLite store in the export's folder."""

import importlib.util
import itertools
import os
import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec

from sidecar.readers._data.source import Source
from sidecar.readers._export.dashboard import Dashboard, Point, Track, Written, missing_client
from sidecar.readers._export.folder import ExportFolder
from sidecar.terms.errors import UsageError

_MISSING = missing_client("MLflow", "mlflow", "mlflow-skinny>=3", "alembic", "sqlalchemy>=2")

try:
    import mlflow
    from mlflow.entities import Metric
    from mlflow.exceptions import MlflowException
except ImportError:
    raise _MISSING from None

_TRACK, _WRITTEN = "grad_sidecar_track", "grad_sidecar_written"
_METRICS_AT_ONCE = 1000  # these three are MLflow's limits
_LONGEST_KEY = 250
_LONGEST_TAG = 5000


class MLflow(Dashboard):
    """Logs each track to an MLflow run, whose own tags say what it has."""

    def __init__(self, source: Source, folder: ExportFolder) -> None:
        super().__init__(source, folder)
        self._is_local = not (folder.is_default and mlflow.is_tracking_uri_set())
        self._uri = mlflow.get_tracking_uri()
        if self._is_local:
            self._uri = f"sqlite:///{folder.path.absolute() / 'mlflow.db'}"
        if self._uri.startswith("sqlite") and not all(map(_has, ("alembic", "sqlalchemy"))):
            raise _MISSING
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "grad-sidecar")
        self._runs: dict[Track, str] = {}
        self._touched: set[str] = set()

    def written(self, track: Track) -> Written:
        if self._is_local and not self.folder.path.exists():
            return Written()
        with _explained():
            query = f"tags.{_TRACK} = '{self.identify(track)}'"
            found = self._client.search_runs([self._experiment], query, max_results=1)
        if not found:
            return Written()
        self._runs[track] = found[0].info.run_id
        return msgspec.json.decode(found[0].data.tags.get(_WRITTEN, "{}"), type=Written)

    def write(self, track: Track, points: Sequence[Point], written: Written) -> str:
        with _explained():
            run = self._runs.get(track) or self._start(track, points[0])
            self._touched.add(run)
            metrics = (
                Metric(_key(tag), value, round(point.time * 1000), point.x)
                for point in points
                for tag, value in point.scalars.items()
            )
            while batch := list(itertools.islice(metrics, _METRICS_AT_ONCE)):
                self._client.log_batch(run, metrics=batch, synchronous=True)
            texts = {tag: text for point in points for tag, text in point.texts.items()}
            for tag, text in texts.items():
                self._client.set_tag(run, _key(tag), text[:_LONGEST_TAG], synchronous=True)
            self._client.set_tag(run, _WRITTEN, _encode(written), synchronous=True)
        return f"the MLflow run {self.title(track)!r} of the experiment {self._experiment_name!r}"

    def next_step(self) -> str | None:
        if not self._is_local:
            return None
        command = f"mlflow ui --backend-store-uri {shlex.quote(self._uri)}"
        if not _has("flask"):  # the extra has the client alone
            command += "  # after: pip install mlflow"
        return command

    def close(self) -> None:
        with _explained():
            for run in self._touched:
                self._client.set_terminated(run)

    @cached_property
    def _client(self) -> Any:
        if self._is_local:
            self.folder.claim()
        return mlflow.MlflowClient(self._uri)

    @cached_property
    def _experiment(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment_name)
        if found is not None:
            return str(found.experiment_id)
        return str(self._client.create_experiment(self._experiment_name))

    def _start(self, track: Track, first: Point) -> str:
        run = self._client.create_run(
            self._experiment,
            start_time=round(first.time * 1000),
            tags={_TRACK: self.identify(track)},
            run_name=self.title(track),
        )
        self._runs[track] = run.info.run_id
        return self._runs[track]


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise UsageError(
            f"MLflow refused the export: {error.message}\n"
            "Check MLFLOW_TRACKING_URI, or name a folder with -o to keep the export on this machine"
        ) from None


def _key(tag: str) -> str:
    """A tag as MLflow allows it. One that had to change gets a digest, and so stays distinct."""
    parts = [re.sub(r"[^\w. -]|^\.+$|^\.\.", "_", part) or "_" for part in tag.split("/")]
    key = "/".join(parts)
    if key == tag and len(key) <= _LONGEST_KEY:
        return key
    return f"{key[: _LONGEST_KEY - 9]}-{zlib.crc32(ascii(tag).encode()):08x}"


def _encode(written: Written) -> str:
    """As the value of a tag. Findings that do not fit are forgotten, and so sent again."""
    findings = dict(written.findings)
    while True:
        text = msgspec.json.encode(msgspec.structs.replace(written, findings=findings)).decode()
        if len(text) <= _LONGEST_TAG or not findings:
            return text
        findings.popitem()


DASHBOARD = MLflow
