"""Run by every Python process under `sidecar run`, which puts this folder on PYTHONPATH.

It hands over to any sitecustomize that it hides, and then does nothing until the process has
imported torch. It imports nothing of ours before that: this may be some other Python altogether.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLE = "GRAD_SIDECAR_LAUNCH"


class _AfterTorch:
    """An import hook that finds nothing itself, and only notices when torch has been loaded."""

    def __init__(self, launch: str) -> None:
        self._launch = launch
        self._loading = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" and not name.startswith("sidecar.hooks"):
            return None
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec: Any = finder.find_spec(name, path, target)
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader, self)
                    return spec
        return None

    def load(self, loader: Any, module: Any) -> None:
        """Runs a module with its real loader, and starts recording once torch has loaded."""
        module.__loader__ = module.__spec__.loader = loader
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        # If it was one of our own modules that imported torch, that module must finish first.
        if not self._loading and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            _activate(self._launch)


class _Loader:
    """Wraps a module's loader, so that the hook learns when the module has run."""

    def __init__(self, loader: Any, hook: _AfterTorch) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._hook.load(self._loader, module)


def _activate(launch: str) -> None:
    """Starts recording in this process. A failure raises only if a clamp was asked for."""
    try:
        kind = importlib.import_module("sidecar.protocol.launch").Launch
        decoded = importlib.import_module("msgspec.json").decode(launch, type=kind)
        if failure := importlib.import_module("sidecar.hooks")._load_failure:
            raise failure
        importlib.import_module("sidecar.hooks._launched").activate(decoded)
    except Exception as error:
        if type(error).__name__ == "UnsupportedTorch":
            reason, message = str(error), f"grad-sidecar: {error}"
        else:
            reason = (
                f"cannot attach to {sys.executable}: {error!r}. "
                "Install it in the environment that trains"
            )
            message = f"grad-sidecar {reason}"
        if importlib.import_module("json").loads(launch).get("clamps"):
            raise RuntimeError(f"{message}; training without --clamp would be wrong") from error
        print(f"{message}. Training goes on, unrecorded", file=sys.stderr)
        _report_unrecorded(reason)


def _report_unrecorded(reason: str) -> None:
    """Does what `sidecar.client.reporting` would, if it could be imported."""
    line = {"process": "", "kind": "unrecorded", "detail": {"reason": reason}}
    path = os.environ.get("GRAD_SIDECAR_REPORTS", "")
    if os.access(path, os.W_OK):
        with open(path, "a") as reports:
            reports.write(importlib.import_module("json").dumps(line) + "\n")


def _run_hidden_sitecustomize() -> None:
    """Takes this folder off the path, and runs the sitecustomize that it hid, if any."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    if os.environ.get(_VARIABLE):
        sys.meta_path.insert(0, _AfterTorch(os.environ[_VARIABLE]))
    _run_hidden_sitecustomize()
