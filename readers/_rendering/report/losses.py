"""Each model's loss and gradient norm over training."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._rendering.figures import losses
from sidecar.readers._rendering.report import markup


def render(analysis: Analysis) -> Iterator[str]:
    figures = [
        figure
        for model in analysis.once(losses.losses_by_model)
        for column in ("loss", "grad_norm")
        if (figure := losses.draw(analysis, model, column)) is not None
    ]
    if figures:
        yield '<h2>Training</h2><div class="figures">'
        yield from map(markup.figure, figures)
        yield "</div>"
