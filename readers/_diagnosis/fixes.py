"""The fixes of the findings on training. Their code runs as it is printed."""

from sidecar.readers._data.select import select
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.wording import plain
from sidecar.terms.health import Measured

_LSTM_GATES, _GRU_GATES = 4, 3
_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")

LOWER_RATE = (
    "Start again with a far lower learning rate, and raise it from there: "
    '`for group in optimizer.param_groups: group["lr"] /= 100`.'
)
PATIENCE = "A lag that differs between samples is learnt slowly, so give it 3,000 steps or more."
WIDER_RANGE = (
    "Scale the loss with a GradScaler, or run this layer in float32, outside autocast: on cuDNN, "
    "autocast takes float16 even if you ask for bfloat16. Then let more of the gradient through."
)
NORMALISE = (
    "Normalise the inputs, best by the mean and deviation of the whole training set. For one "
    "batch: `x = (x - x.mean((0, 1))) / (x.std((0, 1)) + 1e-8)`."
)


def keep_rate(rate: float) -> str:
    """For a learning rate that was raised beyond what the model bears."""
    return (
        "Resume from before that step, look at what the scheduler sets, and keep the rate that "
        f'worked: `for group in optimizer.param_groups: group["lr"] = {rate:.2g}`.'
    )


def clip(analysis: Analysis, model: str, norm: float | None) -> str:
    """`norm` is the run's own usual gradient norm, if that is known."""
    code = f"`nn.utils.clip_grad_norm_(model.parameters(), {norm or 1.0})`"
    scales = analysis.source.scan("steps", analysis.where | select(model=model), ["loss_scale"])
    if any(batch["loss_scale"].null_count < batch.num_rows for batch in scales):
        # Unscaling changes the gradients in place too, so clipping cannot be seen.
        return f"If you do not clip yet, do so after `scaler.unscale_(optimizer)`: {code}."
    if is_clipped(analysis, model):
        return f"Your script seems to clip already. A bound near {norm or 1.0} makes this harmless."
    return f"Clip the gradient at its usual norm, before `optimizer.step()`: {code}."


def is_clipped(analysis: Analysis, model: str) -> bool:
    """Whether the script was seen to change a model's gradients before a step."""
    return any(
        check.seen.parameters.is_rescaled for check in analysis.learning_checks.get(model, [])
    )


class ModuleFixes:
    """Fixes for the module of one site. It is a built-in if the checks have counted its gates."""

    def __init__(self, site: SiteAnalysis, model_sites: list[SiteAnalysis]) -> None:
        structure = site.structure
        self._gates = site.health.now(Measured.GATES)
        self._lacks_biases = site.health.now(Measured.BIASES) == 0
        self._is_fused = site.is_fused
        self._is_stack = sum(each.structure.path == structure.path for each in model_sites) > 1
        self._suffix = ""
        if site.is_fused:
            self._suffix = f"_l{structure.layer}{'_reverse' if structure.reverse else ''}"
        self._module = "model"
        if all(part.isidentifier() for part in structure.module.split(".")):
            self._module = f"model.{plain(structure.module)}"
        elif structure.module:
            self._module = f"model.get_submodule({plain(structure.module)!r})"

    def _for_each_layer(self, template: str) -> str:
        """A statement in which `{weight_hh}` and the like stand for a layer's parameters."""
        if self._is_stack:
            names = {name: f"w[{k}]" for k, name in enumerate(_PARAMETERS)}
            return f"`for w in {self._module}.all_weights: {template.format(**names)}`"
        names = {name: f"{self._module}.{name}{self._suffix}" for name in _PARAMETERS}
        return f"`{template.format(**names)}`"

    def smaller_recurrence(self) -> str:
        if self._gates is None:
            return (
                "Start with smaller recurrent weights, so that no timestep enlarges the state. For "
                "the matrix that multiplies it, run: `nn.init.orthogonal_(weight, gain=0.9)`."
            )
        code = self._for_each_layer("nn.init.orthogonal_({weight_hh}, gain=0.9)")
        return f"Start with smaller recurrent weights. Before training, run: {code}."

    def smaller_weights(self) -> str:
        if self._gates is None:
            return f"{NORMALISE} If they already are, start with smaller weights and biases."
        return (
            "Its inputs are not large, so start with smaller weights and biases. Before training, "
            f"run: `{self._module}.reset_parameters()`."
        )

    def zero_biases(self) -> str:
        if self._lacks_biases:
            return NORMALISE
        if self._gates is None:
            return "Start with biases of zero, and normalise its inputs."
        code = self._for_each_layer("nn.init.zeros_({bias_ih}); nn.init.zeros_({bias_hh})")
        return f"Start with biases of zero. Before training, run: {code}."

    def longer_memory(self, timesteps: int) -> str:
        """The chrono initialisation of Tallec and Ollivier (2018)."""
        draw = f"uniform_(1, {timesteps}).log_()"
        lstm = f"i, f, _, _ = {{bias_ih}}.data.chunk(4); f.{draw}; i.copy_(-f)"
        advice = f"Start its gates with memories of up to {timesteps:,} timesteps."
        if self._lacks_biases:
            advice = f"Make it with bias=True. {advice}"
        if self._gates == _LSTM_GATES:
            return f"{advice} Before training, run: {self._for_each_layer(lstm)}."
        if self._gates == _GRU_GATES:
            code = self._for_each_layer(f"{{bias_ih}}.data.chunk(3)[1].{draw}")
            return f"{advice} Before training, run: {code}."
        if self._gates is None:
            return (
                "Give it a gate that keeps the old state, if it has none, and start that gate's "
                f"bias at the log of a uniform number from 1 to {timesteps:,}."
            )
        kind = "nn.LSTM" if self._is_fused else "nn.LSTMCell"
        return (
            f"It has no gates with which to keep a state, so make it an {kind}. {advice} "
            f"Before training, run: {self._for_each_layer(lstm)}."
        )
