"""A quick subset of `scripts/check-findings`: real trainings, their findings, and the fixes."""

import gc
import importlib
import itertools
import math
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.processes import launched

SCRIPTS = Path(__file__).parents[1] / "scripts/findings"
# With the steps that each needs. The guides train `vanishing` and `truncated` under the command.
TASKS = {
    "level_slow": 60,
    "one_batch": 100,
    "first_word_packed": 30,
    "copy_cut": 200,
    "gain_stack": 30,
    "raw_sine": 30,
    "fast_demand": 100,
}
FIXED = {"gain_stack": 80, "raw_sine": 150, "fast_demand": 80}
# Those that the first few checks decide are cut short.
SHORT = [
    *("mse_broadcast", "broadcast_by_hand", "pairwise_squares"),
    *("double_softmax", "double_sigmoid", "log_probabilities"),
    *("unshifted", "unshifted_one_hot", "unshifted_series", "target_in_window"),
    *("masked_letters", "letter_autoencoder", "series_autoencoder"),
    *("input_viewed", "output_viewed", "attention_over_samples", "log_softmax_over_samples"),
    *("transformer_time_first", "transposed", "batch_norm"),
    *("cut_by_data", "cut_by_detach", "loop_by_hand", "row_by_row"),
    *("no_step", "head_only", "zero_rate", "cleared_too_soon"),
    *("by_hand", "master_copies", "frozen_layer", "detached", "rounded", "zero_head"),
    *("never_cleared", "accumulated_forever", "one_of_two_cleared"),
]
WHOLE = [
    *("digits_mlp", "forecast_by_hand", "scaler", "accumulated", "shuffled_mlp", "policy"),
    *("tiny_sgd", "decayed_at_once", "warm_up", "raw_diabetes", "raw_diabetes_relu"),
]


def nan_target(everyday, watched):
    batches = (everyday.demand() for _ in itertools.count())
    x, y = everyday.demand()
    y[7] = torch.nan
    spoilt = itertools.chain(itertools.islice(batches, 3), [(x, y)])
    everyday.forecast(spoilt.__next__, steps=4)


def long_label(everyday, watched):
    model = watched(nn.Sequential(everyday.Net(read=everyday.each), nn.LogSoftmax(2)))
    for sizes in ([3] * 4, [3, 3, 9, 3]):
        scores = model(everyday.digits(4)[0]).transpose(0, 1)
        F.ctc_loss(scores, torch.arange(1, 10).expand(4, 9), [8] * 4, sizes).backward()


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        modules = [importlib.import_module(name) for name in ("everyday", "tasks", "train")]
        gc.freeze()  # as `small_heap` did before these imports
        yield modules


@pytest.fixture(scope="module")
def run(scripts, tmp_path_factory):
    """All are watched at the defaults, each as a model of one run."""
    (everyday, tasks, train), out = scripts, tmp_path_factory.mktemp("findings")
    make, fit = train.Net, everyday.fit
    with pytest.MonkeyPatch.context() as patch, ExitStack() as handles:

        def watched(model):
            handles.close()
            handles.enter_context(watch(model, out=out, name=name))
            return model

        def fit_watched(model, *arguments, **options):
            fit(watched(model), *arguments, **options | ({"steps": 31} if name in SHORT else {}))

        patch.setattr(train, "Net", lambda *arguments: watched(make(*arguments)))
        patch.setattr(everyday, "fit", fit_watched)
        with watch(nn.Linear(1, 1), out=out):  # it keeps the sidecar running
            for name, steps in TASKS.items():
                train.train(replace(tasks.TASKS[name], steps=steps), seed=0)
            for name in SHORT + WHOLE:
                torch.manual_seed(0)
                everyday.TRAININGS[name].run()
            for training in (nan_target, long_label):
                name = training.__name__
                training(everyday, watched)
            handles.close()
    return open_run(out)


def alarms(diagnosis):
    return [each for each in diagnosis.findings if each.level != "note"]


pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


@pytest.mark.parametrize("name", [*TASKS, *SHORT, *WHOLE])
def test_a_run_gets_its_cause_and_no_other(name, scripts, run):
    everyday, tasks, train = scripts
    truth, diagnosis = (tasks.TASKS | everyday.TRAININGS)[name].truth, run.diagnose(model=name)
    is_sound = truth in ("healthy", "unknown")
    assert {alarm.code for alarm in alarms(diagnosis)} == (set() if is_sound else {truth})
    if name in WHOLE or not is_sound:
        assert diagnosis.status == (truth if is_sound else "problems")
    if name in FIXED:
        task, fix = replace(tasks.TASKS[name], steps=FIXED[name]), alarms(diagnosis)[0].fix
        assert train.train(task, 0, fix) < task.goal < train.train(task, 0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("head_only", "steps: before, rnn. The optimizer does not hold them"),
        ("detached", "no gradient: rnn. The gradient gets as far back as head"),
        ("one_of_two_cleared", "gradients too: head."),
        ("mse_broadcast", "shape [32, 1] and its target to [32, 32]"),
        ("input_viewed", "a reshape from [32, 8, 8] to [8, 32, 8]"),
        ("nan_target", "sample 7"),
        ("nan_target", "That sample's target is NaN"),
        ("long_label", "sample 2"),
        ("long_label", "That sample's label is too long for its frames"),
    ],
)
def test_a_finding_names_its_place(name, words, run):
    assert words in alarms(run.diagnose(model=name))[0].text


def test_labels_that_mean_nothing_leave_the_loss_at_their_entropy(run):
    diagnosis = run.diagnose(model="shuffled_mlp")
    assert diagnosis.headline == "does not learn, 1 warning"
    assert diagnosis.learning[0].baseline == pytest.approx(math.log(10), rel=0.02)


def test_a_failed_command_is_said_first_and_a_model_with_no_site_is_recorded(tmp_path):
    script = (
        "import torch; model = torch.jit.trace(torch.nn.Linear(2, 1), torch.ones(2))\n"
        "for x in (1, 2, torch.nan): model(torch.full((2,), float(x))).sum().backward()\n"
        "exit(3)"
    )
    done = launched(tmp_path, "", "-c", script, check=False)
    assert done.returncode == 3 and "no recurrent site was found" in done.stderr
    assert done.stderr.endswith(f"next: sidecar inspect {tmp_path}\n")
    run = open_run(tmp_path)
    diagnosis = run.diagnose()
    assert [alarm.code for alarm in alarms(diagnosis)] == ["command_failed", "nonfinite"]
    assert diagnosis.findings[0].text == "The command ended with status 3."
    assert diagnosis.headline == "the command failed, 2 faults"
    assert run.metrics().loss.isna().tolist() == [False, False, True]


def test_the_script_prints_truth_against_finding():
    """Each needs the launcher: it has several ranks, several models, or no site."""
    names = ["ddp_bypassed", "local_sgd", "head_left_out", "digits_mlp", "new_leaf", "low_bias"]
    done = subprocess.run(
        [sys.executable, SCRIPTS / "prove.py", *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for line in ("called healthy: 2 of 2", "right cause: 4 of 4", "rescued the run: 1 of 1"):
        assert line in done.stdout
