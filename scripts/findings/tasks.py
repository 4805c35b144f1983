"""Trainings whose gradient through time is sound, or sick in one way. See everyday.py too."""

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
    "latch": _LATCH,
    "adding": _ADDING,
    "adding_tanh": replace(_ADDING, cell="tanh", rate=3e-3, steps=300),
    "gain_tanh": replace(_TANH, truth="exploding", gain=4.0, clips=False),
    "gain_relu": replace(_RELU, truth="exploding", gain=3.0, clips=False),
    "raw_sine": replace(_SINE, truth="saturated", input_scale=100.0, input_offset=1000.0),
    "raw_gru": replace(_GRU, truth="saturated", input_scale=1000.0),
    "low_bias": replace(_RELU, truth="dead", bias=-1.5),
    "copy_cut": replace(_COPY, truth="truncated", length=3),
    "fast_text": replace(_TEXT, truth="learning_rate", rate=1.0),
    "fast_tanh": replace(_TANH, truth="learning_rate", rate=0.3),
}

_DEMAND = Task("healthy", "demand", length=48, steps=200)
_SHORT_LATCH = replace(_LATCH, length=60, steps=300, rate=1e-2)
_RAW = {"truth": "saturated", "input_scale": 200.0, "input_offset": 800.0}
_LOOP = replace(_DEMAND, length=24, steps=120)

LATER = {
    "words_stack": Task("healthy", "words", "GRU", goal=0.95, layers=2, dropout=0.2, length=20),
    "tagger_packed": Task(
        "healthy", "word_ends", "GRU", both_directions=True, length=24, steps=150
    ),
    "demand_stack": replace(_DEMAND, layers=2),
    "demand_stream": replace(_DEMAND, problem="demand_stream", length=8),
    "demand_batch_1": replace(_DEMAND, batch=1, steps=600, rate=3e-3),
    "demand_cells": replace(_LOOP, cell="GRUCell"),
    "demand_custom": replace(_LOOP, cell="custom"),
    "level_slow": Task("healthy", "level", goal=0.9, length=80, rate=2e-4),
    "recent_batch_4": replace(_GRU, cell="LSTM", batch=4, steps=500),
    "text_two_ranks": replace(_TEXT, ranks=2, length=40, steps=200),
    "latch_attention": replace(_SHORT_LATCH, truth="healthy", attends=True),
    "coin": Task("not_learning", "coin", goal=0.9, length=80),
    "one_batch": Task("unknown", "one_batch", goal=1.1, length=80, batch=8, rate=1e-4),
    "first_word_packed": Task("vanishing", "first_word", "GRU", length=75, steps=150),
    "latch_stack": replace(_SHORT_LATCH, layers=2),
    "latch_batch_8": replace(_SHORT_LATCH, batch=8, steps=400),
    "latch_two_ranks": replace(_SHORT_LATCH, ranks=2, batch=16),
    "latch_custom": replace(_SHORT_LATCH, cell="custom", length=50, steps=150),
    "echo_cut": Task("truncated", "echo", lag=8, length=4, steps=600),
    "raw_demand_cells": replace(_LOOP, cell="LSTMCell", **_RAW),
    "gain_stack": replace(_DEMAND, truth="exploding", cell="tanh", layers=2, gain=3.0),
    "low_bias_stack": replace(_DEMAND, truth="dead", cell="relu", layers=2, bias=-2.0, rate=3e-3),
    "fast_demand": replace(_DEMAND, truth="learning_rate", cell="GRU", rate=2.0),
}

TASKS = FIRST | LATER
