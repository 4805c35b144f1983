"""What an export wrote, read back by each tool's own client, as {tag: [(x, value), ...]}."""

import json
import subprocess
import sys
from collections import defaultdict

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def tensorboard(folder, attempt=0):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    unlimited = dict.fromkeys(["scalars", "tensors", "histograms"], 0)
    events = EventAccumulator(str(folder / f"attempt-{attempt}"), unlimited).Reload()
    tags = events.Tags()
    found = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags["scalars"]}
    for tag in tags["tensors"]:
        texts = ((e.step, e.tensor_proto.string_val[0].decode()) for e in events.Tensors(tag))
        found[tag] = [(x, " ".join(text.split())) for x, text in texts]
    for tag in tags["histograms"]:
        found[tag] = [(e.step, list(e.histogram_value.bucket)) for e in events.Histograms(tag)]
    return found


def wandb(folder):
    """Through wandb-core, which is what `wandb leet inspect` runs."""
    from wandb.util import get_core_path

    rows = []
    for log in folder.glob("wandb/offline-run-*/*.wandb"):
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        text = subprocess.check_output([*command, "--run-file", log, folder / "wandb"], text=True)
        records = map(json.loads, text.splitlines())
        rows += [record["history"]["item"] for record in records if record["type"] == "history"]
    found = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["_step"]):
        for tag, value in row.items():
            found[tag.removesuffix(".values")].append((row["_step"], value))
    return dict(found)


def mlflow(uri, name):
    """A text is a tag of the run, and so has no x."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("grad-sidecar").experiment_id
    (run,) = [run for run in client.search_runs([experiment]) if run.info.run_name == name]
    assert run.info.status == "FINISHED"
    found = {tag: [(None, text)] for tag, text in run.data.tags.items()}
    for tag in run.data.metrics:
        history = client.get_metric_history(run.info.run_id, tag)
        found[tag] = sorted((metric.step, metric.value) for metric in history)
    return found


def hide(package, monkeypatch):
    """As if a client were not installed."""
    monkeypatch.delitem(sys.modules, f"sidecar.readers._export.{package}", raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
