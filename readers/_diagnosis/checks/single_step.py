"""Notes that one step shows no trend, and which findings a run is too short for."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.terms.causes import WARM_UP_STEPS
from sidecar.terms.words import counted

# The health checks say for themselves what they had too few steps for.
_STEPS_NEEDED = {"state_not_detached": 4, "spike": WARM_UP_STEPS + 1}
_ENOUGH = max(_STEPS_NEEDED.values())


def check(analysis: Analysis) -> Iterator[Finding]:
    if analysis.source.step is not None:  # the user asked to see one step
        return
    steps = _steps_trained(analysis)
    if 0 < steps < _ENOUGH:
        needs = {code: needed for code, needed in _STEPS_NEEDED.items() if steps < needed}
        listed = " and ".join(f"`{code}` needs {needed}" for code, needed in needs.items())
        text = f"Some findings need more steps: {listed}, and there "
        text += "was only one step." if steps == 1 else f"were {counted(steps, 'step')}."
        yield Finding("note", text, "few_steps", evidence={"steps": steps, "needed": needs})
    if analysis.diagnosis.steps == 1 and steps != 1:
        yield Finding(
            "note",
            "Only one step was recorded, so there is nothing on trends. "
            "Train for longer, or lower --every.",
            "single_step",
        )


def _steps_trained(analysis: Analysis) -> int:
    """The steps in `metrics`, counted no further than `_ENOUGH`. A run of format 1 has none."""
    steps: set[int] = set()
    for batch in analysis.source.scan("metrics", analysis.where, ["step"]):
        steps.update(batch["step"].unique()[:_ENOUGH].to_pylist())
        if len(steps) >= _ENOUGH:
            break
    return len(steps)
