"""`inspect` and `report` with several runs, `--step` and `--fail-on`."""

import json
import re
import shutil

import numpy as np
import pytest

from sidecar.readers import compare, open_run
from sidecar.terms.errors import UsageError
from tests.cli.test_report import browse, needs_browser
from tests.readers.commands import HOSTILE, sidecar
from tests.readers.synthetic import Builder, Signal, decaying


def build(path, decays, steps=3, length=60, model="Net", nan=False, drop=False):
    """Steps 0, 10, 20 and so on of sites with these decays, and a loss of 1 / (step + 1)."""
    with Builder(path) as run:
        for step in range(10 * steps):
            run.metrics(step, 1 / (step + 1), model=model)
            if step % 10 == 0:
                grads = {site: decaying(decay, length) for site, decay in decays.items()}
                if nan and step == 10:
                    next(iter(grads.values()))[:5] = np.nan
                run.record(step, *(Signal(s, "h", g) for s, g in grads.items()), model=model)
        if drop:
            run.drop(10 * steps, model=model)
    return path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They differ in their model's name, their sites, and the lengths of run and sequence."""
    folder = tmp_path_factory.mktemp("runs")
    before = build(folder / "before", {"rnn": 0.5, "old": 0.9}, nan=True)
    after = build(folder / "after", {"new": 0.9, "rnn": 0.9}, 5, 80, model="Net2", drop=True)
    return before, after


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return build(tmp_path_factory.mktemp("clean"), {"rnn": 0.99})


def words(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_findings_horizons_and_losses_are_matched(runs):
    result = sidecar("inspect", *runs)
    lines = words(result)
    assert result.exit_code == 0
    assert lines[0][:4] == ["A", f"{runs[0]}:", "1", "fault"]
    assert [line[:2] for line in lines[3:] if line[:1] in (["gone"], ["new"])][:2] == [
        ["gone", "nonfinite"],
        ["new", "dropped"],
    ]
    # 0.5 ** 7 and 0.9 ** 44 are the first powers under 1%.
    at = lines.index(["rnn", "A", "fades", "0.500", "7", "20"])
    assert lines[at + 1] == ["B", "fades", "0.900", "44", "up", "37", "40"]
    assert ["B", "absent"] in lines and ["new", "A", "absent"] in lines
    assert ["timesteps", "60", "80"] in lines and "samples" not in result.stdout
    assert f"Loss of A: 0.75 at the start, {(1 / 29 + 1 / 30) / 2:.3g} at the end" in result.stdout


def test_a_horizon_that_the_sequence_cut_short_is_a_lower_bound(runs, clean):
    assert ["B", "stable", "0.990", "60+", "up", "53+", "20"] in words(
        sidecar("inspect", runs[0], clean)
    )
    assert ["B", "stable", "0.990", "60+", "20"] in words(sidecar("inspect", clean, clean))


def test_json_has_each_run_whole_and_what_changed(runs):
    found = json.loads(sidecar("inspect", *runs, "--json").stdout, parse_constant=pytest.fail)
    assert found == compare(*runs).to_dict()
    assert found["runs"][1] == {"path": str(runs[1]), **open_run(runs[1]).diagnose().to_dict()}
    changes = {(each["code"], each["site"]): each["change"] for each in found["findings"]}
    assert changes["nonfinite", "rnn"] == "gone" and changes["memory", "rnn"] == "stays"
    horizons = {s["site"]: [run and run["horizon"] for run in s["by_run"]] for s in found["sites"]}
    assert horizons == {"rnn": [7, 44], "old": [44, None], "new": [None, 44]}


def test_three_runs_say_which_have_a_finding(runs, clean):
    lines = words(sidecar("inspect", clean, runs[0], clean))
    assert ["in", "B", "nonfinite"] in [line[:3] for line in lines]


def test_runs_with_nothing_in_common_still_compare(clean, tmp_path):
    Builder(tmp_path / "empty").__exit__()
    other = build(tmp_path / "other", {"cell": 0.5})
    assert "no site in common" in sidecar("inspect", clean, other).stdout
    assert "B has no recorded step" in sidecar("inspect", clean, tmp_path / "empty").stdout
    for pair in ([clean, tmp_path / "empty"], [tmp_path / "empty"] * 2, [clean, other]):
        assert sidecar("report", *pair).exit_code == 0


def test_a_mistake_names_the_run_that_it_is_about(runs, tmp_path):
    assert f"{runs[1]} has no model 'Net'" in sidecar("inspect", *runs, "--model", "Net").stderr
    assert str(tmp_path / "none") in sidecar("report", runs[0], tmp_path / "none").stderr
    with pytest.raises(UsageError, match="two runs or more"):
        compare(runs[0])


def test_the_page_overlays_the_curves_and_the_losses(runs):
    assert f"Wrote {runs[1] / 'comparison.html'}" in sidecar("report", *runs).stdout
    page = (runs[1] / "comparison.html").read_text()
    figures = re.findall(r'<div class="figure"><script type="application/json">(.*?)</sc', page)
    loss, decay, horizon, *_ = (json.loads(figure)["data"] for figure in figures)
    for lines in (loss, decay, horizon):
        assert [line["name"] for line in lines[:2]] == ["A before", "B after"]
    assert "gone: nonfinite" in page


@needs_browser
def test_the_page_draws_offline_and_names_stay_text(tmp_path):
    sites = dict.fromkeys(HOSTILE[:2], 0.5)
    paths = [build(tmp_path / name, sites, model=HOSTILE[0], nan=True) for name in ("<i>a", "b")]
    sidecar("report", *paths, "-o", tmp_path / "both.html")
    page, console = browse(tmp_path / "both.html", tmp_path)
    assert console == [] and "<i>" not in page
    assert page.count('js-plotly-plot"') == 1 + 2
    assert page.count(">A &lt;i&gt;a<") == 1 + 2


def test_one_step_is_shown_alone(tmp_path):
    with Builder(tmp_path) as run:
        for step, decay in ((0, 0.5), (10, 0.9), (20, np.nan)):
            run.record(step, Signal("rnn", "h", decaying(decay)))
    result = sidecar("inspect", tmp_path, "--step", 0, "--fail-on", "warning")
    assert result.exit_code == 0 and result.stdout.startswith(f"{tmp_path} at step 0: ")
    assert ["rnn", "fades", "0.500", "7"] in [line[:4] for line in words(result)]
    assert "Only one step" not in result.stdout
    assert sidecar("inspect", tmp_path, "--step", 20, "--fail-on", "fault").exit_code == 3
    sidecar("report", tmp_path, "--step", 10)
    page = (tmp_path / "report.html").read_text()
    assert "at step 10" in page and "forgets after 44" in page


@pytest.mark.parametrize("command", ["inspect", "report"])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (13, "did not record step 13. The nearest recorded steps are 10 and 20"),
        (10**6, "The nearest recorded step is 40"),
        (50, "step 50 (it was dropped: ring_full). The nearest recorded step is 40"),
    ],
)
def test_for_a_step_that_was_not_recorded_the_nearest_are_named(runs, command, step, message):
    result = sidecar(command, runs[1], "--step", step)
    assert result.exit_code == 1 and message in result.stderr


def test_one_step_of_two_runs(runs):
    assert ["B", "fades", "0.900", "44", "up", "37", "0"] in words(
        sidecar("inspect", *runs, "--step", 0)
    )
    assert f"{runs[0]} did not record step 40" in sidecar("inspect", *runs, "--step", 40).stderr


def test_fail_on_has_a_status_of_its_own(runs, clean, tmp_path):
    faulty, warned = runs

    def status(*arguments):
        return sidecar("inspect", *arguments).exit_code

    assert [status(run, "--fail-on", "fault") for run in (faulty, warned, clean)] == [3, 0, 0]
    assert [status(run, "--fail-on", "warning") for run in (faulty, warned, clean)] == [3, 3, 0]
    assert (status(faulty), status(clean, faulty, "--fail-on", "fault")) == (0, 3)
    assert (status(tmp_path, "--fail-on", "fault"), status(clean, "--fail-on", "note")) == (1, 2)
    result = sidecar("inspect", faulty, "--json", "--fail-on", "fault")
    assert json.loads(result.stdout)["steps"] == 3
    assert result.stderr == f"{faulty} fails --fail-on fault: nonfinite\n"


def test_a_range_of_steps_is_shown_alone(tmp_path):
    with Builder(tmp_path) as run:
        for step in range(100):
            run.metrics(step, 1.0, grad_norm=500.0 if step in (15, 65) else 1.0)
        for step, decay in ((0, 0.5), (20, np.nan), (50, 0.8), (70, 0.9), (90, 0.99)):
            run.record(step, Signal("rnn", "h", decaying(decay)))
        run.event("late", step=20)
        run.event("rank_lost", step=60)
    found = json.loads(sidecar("inspect", tmp_path, "--steps", "50:90", "--json").stdout)
    assert [point["step"] for point in found["sites"][0]["history"]] == [50, 70]
    assert (found["steps"], found["sites"][0]["horizon"], found["first_nonfinite"]) == (2, 44, None)
    assert ([each["step"] for each in found["spikes"]], found["events"]) == ([65], {"rank_lost": 1})
    assert sidecar("inspect", tmp_path, "--steps", ":21", "--fail-on", "fault").exit_code == 3
    sidecar("report", tmp_path, "--steps", "50:")
    assert "from step 50:" in (tmp_path / "report.html").read_text()
    missing = sidecar("inspect", tmp_path, "--steps", "21:50").stderr
    assert "any of those steps. The nearest recorded steps are 20 and 50" in missing
    assert "not both" in sidecar("inspect", tmp_path, "--steps", ":9", "--step", 0).stderr


def test_the_commands_are_compared_by_their_options(runs, tmp_path):
    copies = []
    for run, words in zip(runs, (["--lr", "0.1", "--fast"], ["--lr", "1"]), strict=True):
        copies.append(shutil.copytree(run, tmp_path / run.name))
        manifest = json.loads((run / "run.json").read_text())
        manifest["command"] = ["python", "train.py", "--seed", "1", *words]
        (copies[-1] / "run.json").write_text(json.dumps(manifest))
    command, *_ = compare(*copies).to_dict()["settings"]
    assert command == {"name": "command", "by_run": ["--lr 0.1 --fast", "--lr 1"]}


def test_a_loss_that_was_divided_for_accumulation_is_comparable(tmp_path):
    for passes in (1, 8):
        with Builder(tmp_path / str(passes)) as run:
            for step in range(40 * passes + passes // 2):  # the last update is unfinished
                run.metrics(step, 2.0 / passes, *divmod(step, passes))
    (losses,) = compare(tmp_path / "1", tmp_path / "8").to_dict()["losses"]
    assert losses["by_run"] == [{"start": 2.0, "end": 2.0}] * 2
