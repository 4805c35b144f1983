"""The trainings. The thresholds were fixed on `FIRST`, before `LATER` was written."""

from dataclasses import replace

from task import Task

_TEXT = Task("healthy", "characters", goal=0.75, hidden=64, length=64, batch=16)
_SINE = Task("healthy", "sine")
_GRU = Task("healthy", "recent_input", "GRU")
_TANH = Task("healthy", "recent_input", "tanh", length=100, rate=3e-3)
_RELU = Task("healthy", "recent_input", "relu", rate=3e-3)
_LATCH = Task("vanishing", "latch", length=100, rate=3e-3, steps=400)
_ADDING = Task("vanishing", "adding", length=100, rate=2e-2, steps=1000)
_COPY = Task("healthy", "copy", lag=5, length=9, steps=900)
# Windows of 2K - 1 timesteps, for a truncation K of 10 and of 5.
_AICHER = replace(_COPY, lag=10, length=19, layers=2, hidden=50, batch=64, rate=5e-3, steps=4000)

FIRST = {
    "text": _TEXT,
    "text_stream": Task("healthy", "character_stream", "GRU", 0.75, hidden=64, length=32),
    "sine": _SINE,
    "recent_gru": _GRU,
    "recent_tanh": _TANH,
    "recent_relu": _RELU,
    "latch_bias": replace(_LATCH, truth="healthy", memory="forget_bias"),
    "latch_chrono": replace(_LATCH, truth="healthy", memory="chrono"),
    "adding_chrono": replace(_ADDING, truth="healthy", memory="chrono"),
    "copy": _COPY,
    "aicher_10": _AICHER,
    "latch": _LATCH,
    "adding": _ADDING,
    "adding_tanh": replace(_ADDING, cell="tanh", rate=3e-3, steps=300),
    "gain_tanh": replace(_TANH, truth="exploding", gain=4.0, clips=False),
    "gain_relu": replace(_RELU, truth="exploding", gain=3.0, clips=False),
    "raw_sine": replace(_SINE, truth="saturated", input_scale=100.0, input_offset=1000.0),
    "raw_gru": replace(_GRU, truth="saturated", input_scale=1000.0),
    "low_bias": replace(_RELU, truth="dead", bias=-1.5),
    "copy_cut": replace(_COPY, truth="truncated", length=3),
    "aicher_5": replace(_AICHER, truth="truncated", length=9),
    "fast_text": replace(_TEXT, truth="learning_rate", rate=1.0),
    "fast_tanh": replace(_TANH, truth="learning_rate", rate=0.3),
}

LATER: dict[str, Task] = {}

TASKS = FIRST | LATER
