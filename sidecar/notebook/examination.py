"""`examine`, and the `Examination` that it returns."""

import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from sidecar.hooks import watch
from sidecar.hooks._base.options import Dims, LossScale, Names
from sidecar.notebook.scratch import Scratch
from sidecar.readers import Run, open_run
from sidecar.readers._data.source import Source
from sidecar.readers._data.staging import staged
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._rendering import notebook
from sidecar.store.snapshot import Snapshot
from sidecar.terms.errors import UsageError

_RECORDING = "examine is still recording. Its result is ready after the `with` block, or close()"
_OPTION = re.compile(
    r"--(sites|signals|every|incidents|time-dim|batch-dim)\b"
    r"(?: (\d+|\w+(?:,\w+)+|influence|values|reach|locate|save)\b)?"
)


class _ScratchSnapshot(Snapshot):
    """Keeps its folder for as long as anything that was made from it may read on."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(scratch.run)
        self._scratch = scratch


class Examination(Run):
    """A recording while it is open, and then a `Run` that shows its findings and figures."""

    def __init__(self, recording: ExitStack, scratch: Scratch, name: str) -> None:
        self._recording, self._scratch, self._name = recording, scratch, name
        self._is_recording = True
        self._opened: Source | None = None
        self._analysed = None

    def close(self) -> None:
        """Stops recording, and waits until every step is stored. The model is then as it was."""
        self._is_recording = False
        self._recording.close()

    def save(self, path: str | os.PathLike[str]) -> Run:
        """Copies the run into a new or empty folder, and opens it there."""
        run, target = self.path, Path(path)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UsageError(f"{target} is in the way. Remove it, or save to a new folder")
        with staged(target, folder=True) as draft:
            shutil.copytree(run, draft, dirs_exist_ok=True)
        return open_run(target)

    def __enter__(self) -> Self:
        if not self._is_recording:
            raise UsageError("this examination has ended. Call sidecar.examine(model) again")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._is_recording:
            return f"<{_RECORDING}>"
        return repr(self.summary())

    def _repr_html_(self) -> str | None:
        """What a notebook shows."""
        if self._is_recording:
            return None
        return notebook.render(self._analysis(None, None, None))

    def _analysis(self, *filters: Any, **named: Any) -> Analysis:
        analysis = super()._analysis(*filters, **named)
        findings = tuple(map(_reworded, analysis.diagnosis.findings))
        return replace(analysis, diagnosis=replace(analysis.diagnosis, findings=findings))

    @property
    def _source(self) -> Source:  # type: ignore[override]
        """What `Run` reads from. There is none until the recording has ended."""
        if self._is_recording:
            raise UsageError(_RECORDING)
        # Ctrl-C may have cut `close` short, and left the sidecar to finish alone.
        if self._opened is None or self._opened.snapshot.state == "live":
            self._opened = Source(_ScratchSnapshot(self._scratch), name=self._name)
            self._analysed = None
        return self._opened

    # What is written to the run's own folder would vanish with it.

    def _default_report(self, name: str) -> Path:
        return Path(name)

    def _default_export(self, to: str) -> Path:
        return Path(f"examined-{self.manifest['id'][:6]}-{to}")


def examine(
    model: Any,
    *,
    sites: Names | None = None,
    signals: Names | None = None,
    time_dim: Dims = None,
    batch_dim: Dims = None,
    loss_scale: LossScale = None,
    every: int = 1,
    tensors: bool = False,
    name: str | None = None,
    incidents: Literal["off", "locate", "save"] = "locate",
    health: bool = True,
    loops: bool = True,
) -> Examination:
    """Records every backward pass of a `with` block, with no folder to name.

    The result shows findings and figures, and has the methods of a `Run`. Its data goes when it
    does, unless you `save` it. The arguments are those of `watch`.
    """
    scratch, recording = Scratch(), ExitStack()
    scratch.before_removal(recording.close)  # if the result is dropped while it still records
    try:
        handle = watch(
            model,
            out=scratch.run,
            on_full="block",
            sites=sites,
            signals=signals,
            time_dim=time_dim,
            batch_dim=batch_dim,
            loss_scale=loss_scale,
            every=every,
            tensors=tensors,
            name=name,
            incidents=incidents,
            health=health,
            loops=loops,
        )
        recording.callback(handle.close)
        return Examination(recording, scratch, name or f"examine({type(model).__name__})")
    except BaseException:
        scratch.remove()
        raise


def _reworded(finding: Finding) -> Finding:
    """The finding for a user of `examine`, who types `every=1` and not `--every 1`."""
    fix = finding.fix and _OPTION.sub(_keyword, finding.fix)
    return replace(finding, text=_OPTION.sub(_keyword, finding.text), fix=fix)


def _keyword(option: re.Match[str]) -> str:
    name, value = option[1].replace("-", "_"), option[2] or ""
    if value and not value.isdigit():
        value = f'"{value}"'
    return f"{name}={value}"
