import html
import re
import shutil
import subprocess

import numpy as np
import pytest

from sidecar.readers._rendering.report import run as report_page
from tests.readers.commands import HOSTILE, eventful_run, sidecar
from tests.readers.synthetic import Builder, Signal, decaying

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


def browse(page, tmp_path, anchor="", width=1200):
    """The page once its scripts have run, with no network, and all that it logged."""
    result = subprocess.run(
        [
            CHROMIUM,
            *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
            *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
            *("--no-proxy-server", f"--user-data-dir={tmp_path / 'profile'}"),
            *("--enable-logging=stderr", "--virtual-time-budget=60000", "--dump-dom"),
            f"--window-size={width},900",
            page.as_uri() + anchor,
        ],
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    drawn = re.sub(r"<script\b.*?</script>", "", result.stdout, flags=re.DOTALL)
    return drawn, [line for line in result.stderr.splitlines() if ":CONSOLE" in line]


@needs_browser
def test_the_report_draws_offline_with_no_console_error_and_names_stay_text(tmp_path):
    run = eventful_run(tmp_path / "<i>run", HOSTILE, model=HOSTILE[0])
    assert sidecar("report", run).exit_code == 0
    report = run / "report.html"
    probe = "console.log('overflow', document.documentElement.scrollWidth - innerWidth)"
    opened = report.read_text().replace('<details id="e', '<details open id="e')
    report.write_text(f"{opened}<script>setTimeout(() => {probe}, 30000)</script>")
    page, (logged,) = browse(report, tmp_path, "#s4", width=500)
    assert int(re.search(r'"overflow (-?\d+)"', logged)[1]) <= 0
    # The NaN's figure, that of the events, and the six of the site that was asked for.
    assert page.count('js-plotly-plot"') == 1 + 1 + 6
    assert page.index("forward state at step 5") < page.index('class="figure js')
    assert "<i>" not in page
    legends = [html.unescape(text) for text in re.findall(r'"legendtext"[^>]*>([^<]*)<', page)]
    shown = [name.replace("\x1b", r"\x1b") for name in HOSTILE]
    assert all(f"{html.escape(name, quote=False)} forgets after" in page for name in shown)
    assert shown[4] in legends


def test_many_sites_long_sequences_and_floods_of_events_stay_under_ten_megabytes(tmp_path):
    with Builder(tmp_path) as run:
        grad = np.random.default_rng(0).lognormal(size=(256, 1, 1))
        for step in range(120):
            run.record(step, *(Signal(f"cell{site}", "h", grad) for site in range(13)))
        run.record(120, *(Signal(f"{site}{'<' * 999}", "h", grad[:4]) for site in range(300)))
        run.record(121, Signal("cell0", "h", decaying(1.0001, length=50_000)))
        for number in range(3000):
            run.event(f"kind{number % 15}", f'{{"text": "{"&" * 5000}"}}')
    assert sidecar("report", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_bytes()
    assert len(page) < 10_000_000
    assert b"Of 313 sites, the worst 200 are listed and 12 drawn" in page


def test_figures_give_way_to_the_size_limit(tmp_path, monkeypatch):
    run = eventful_run(tmp_path, ["a", "b", "c"])
    sidecar("report", run)
    limit = (run / "report.html").stat().st_size - 5000
    monkeypatch.setattr(report_page, "_LIMIT", limit)
    sidecar("report", run)
    page = (run / "report.html").read_bytes()
    assert len(page) < limit and b"3 are listed and 2 drawn" in page


def test_an_empty_run_gets_a_report_that_says_so(tmp_path):
    with Builder(tmp_path):
        pass
    assert "No step was recorded" in sidecar("report", tmp_path).stderr
    assert b"No step was recorded" in (tmp_path / "report.html").read_bytes()


def test_only_an_earlier_report_is_overwritten(tmp_path):
    run, target = eventful_run(tmp_path / "run"), tmp_path / "new" / "out.html"
    for _ in range(2):
        assert f"Wrote {target}" in sidecar("report", run, "-o", target).stdout
    target.write_text("my notes")
    assert "is not a report" in sidecar("report", run, "-o", target).stderr
    assert "is a folder" in sidecar("report", run, "-o", tmp_path).stderr
    assert "cannot write" in sidecar("report", run, "-o", target / "below.html").stderr
    assert target.read_text() == "my notes"
    assert list(target.parent.iterdir()) == [target]


def test_a_failure_keeps_the_earlier_report(tmp_path):
    run = eventful_run(tmp_path)
    sidecar("report", run)
    before = (run / "report.html").read_bytes(), sorted(run.iterdir())
    max((run / "stats").iterdir()).write_bytes(b"ruined")
    assert "sidecar verify" in sidecar("report", run).stderr
    assert ((run / "report.html").read_bytes(), sorted(run.iterdir())) == before
