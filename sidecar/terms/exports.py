"""The formats that a run can be exported to.

They are named here so that `sidecar export --help` need not load the readers' libraries.
"""

# Each is the name of a module in readers/_export.
EXPORT_FORMATS = (
    "arrow",
    "tensorboard",
    "wandb",
    "mlflow",
)
