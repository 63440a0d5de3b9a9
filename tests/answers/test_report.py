"""The report, in a real browser that is offline."""

import base64
import csv
import json
import math
import os
import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from support import files
from support.answers import command, trial

from tune_loggers import report_results, summarize_results

pytestmark = [pytest.mark.slow, pytest.mark.full]
expect.set_options(timeout=30_000)

HOSTILE = "</script><img src=http://127.0.0.1:9/x onerror=alert(1)><!--{{7*7}}{% x %}$$a$$\u2028\x1b[31m"
SHOWN = HOSTILE.replace("\u2028", "\\u2028").replace("\x1b", "\\x1b")
PLOT_VIEW = 'window.plotView = () => Bokeh.index.roots.find(view => view.model.type == "Figure")'
# What Bokeh has been given to draw, from the back to the front.
DRAWN = """() => plotView().model.renderers.filter(r => r.glyph.type == "MultiLine").flatMap(r => {
    const { ys, alpha, colour } = r.data_source.data;
    return ys.map((values, at) => ({ values: [...values], alpha: alpha[at], colour: colour[at] }));
})"""
X_RANGE = "() => { const { start, end } = plotView().model.x_range; return end - start }"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:  # Tox hands CI on under a name of its own.
        in_ci = os.environ.get("CI") or os.environ.get("__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI")
        (pytest.fail if in_ci else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report. Afterwards it must have made no request, and shown no error, warning or dialog."""

    @contextmanager
    def open_report(report, **device):
        (path := tmp_path / "page.html").write_text(getattr(report, "html", report), encoding="utf-8")
        context, trouble = browser.new_context(offline=True, **device), []
        page = context.new_page()
        page.add_init_script(PLOT_VIEW)
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.goto(path.as_uri())
        if page.locator("#curves").count():
            page.wait_for_selector("#chart[data-drawn]")
        yield page
        context.close()
        assert trouble == []

    return open_report


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("report") / "exp"
    for n in range(12):
        config = {"lr": 10.0 ** -(n // 3), "seed": n % 3, "net": {"same": "wide"}}
        trial(root / f"t{n:02d}", [n + 4, n + 2, n + 1], config, saves=[3], acc=[0, n / 20, n / 10])
    for n in (1, 2):
        trial(root / f"crashed{n}", [0.5], config | {"lr": 1.0, "seed": 2 + n}, error=MemoryError(f"needs {n} GiB"))
    trial(root / "never", [], {"lr": 1.0, "seed": 5}, error=KeyError("x"))
    return root


@pytest.fixture(scope="module")
def report(sweep):
    return report_results(sweep, "loss", "min")


def names(page):
    return page.locator("#table tbody td:nth-child(2)")


def highlighted(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return sorted(line["values"][-1] for line in page.evaluate(DRAWN) if line["alpha"] == 1)


def test_the_answer_and_the_sections(report, sweep, opened):
    with opened(report) as page:
        answer = page.inner_text("#answer")
        assert "(trial t00) did best: its lowest loss is 1 at step 3." in answer
        assert "15 trials: 12 finished, 3 failed." in answer
        assert str(sweep / "t00" / "checkpoint_000003") in answer
        sections = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
        assert sections == ["answer", "leaderboard", "curves", "parameters", "failures"]
        failures = ["2 trials, with errors like MemoryError: needs 1 GiB", "1 trial KeyError: 'x'"]
        expect(page.locator("#failures summary")).to_have_text(failures)
        expect(page.locator("#importance .evident td").first).to_have_text("lr")
        expect(page.locator("#scatter .name").first).to_have_text("lr (log)")


def test_sort_search_details_and_download(report, sweep, opened, tmp_path):
    with opened(report) as page:
        page.click("#more")
        expect(names(page)).to_have_text([*(f"t{n:02d}" for n in range(12)), "crashed1", "crashed2", "never"])
        header = page.get_by_role("button", name="best", exact=True)
        header.click()
        expect(names(page).first).to_have_text("crashed1")
        page.keyboard.press("Enter")
        expect(names(page).first).to_have_text("t11")
        expect(names(page).last).to_have_text("never")
        page.fill("#search", "lr=0.01 seed=2")
        expect(names(page)).to_have_text(["t08"])
        names(page).get_by_role("button").click()
        expect(page.locator(".details")).to_contain_text("net/samewide")
        with page.expect_download() as download:
            page.click("#download")
        summarize_results(sweep, "loss", "min", tmp_path / "summary.csv")
        assert download.value.path().read_bytes() == (tmp_path / "summary.csv").read_bytes()


def test_selecting_and_brushing_highlight_the_curves(report, opened):
    with opened(report) as page:
        assert highlighted(page) == [1, 2, 3, 4, 5, 6, 7]
        page.get_by_label("Highlight t08").check()
        assert highlighted(page) == [9]
        page.get_by_role("button", name="Clear selection").first.click()
        axis = page.get_by_label("Filter by lr")
        axis.scroll_into_view_if_needed()
        box = axis.bounding_box()
        page.mouse.move(box["x"] + 18, box["y"] + 275)
        page.mouse.down()
        page.mouse.move(box["x"] + 18, box["y"] + 220, steps=3)
        page.mouse.up()
        expect(names(page)).to_have_text(["t09", "t10", "t11"])
        assert highlighted(page) == [10, 11, 12]
        axis.press("Escape")
        axis.press("ArrowUp")
        expect(names(page)).to_have_text(["t00", "t01", "t02", "crashed1", "crashed2", "never"])


def test_metric_scale_smoothing_zoom_and_hover(report, opened):
    with opened(report) as page:
        page.fill("#smooth", "0.5")
        assert highlighted(page)[0] == pytest.approx(pd.Series([4, 2, 1]).ewm(alpha=0.5).mean().iloc[-1])
        page.fill("#smooth", "0")
        whole, chart = page.evaluate(X_RANGE), page.locator("#chart")
        chart.scroll_into_view_if_needed()
        x, y = page.evaluate(
            "() => { const f = plotView().frame; return [f.x_scale.compute(2), f.y_scale.compute(5)] }"
        )
        chart.hover(position={"x": x, "y": y})
        expect(page.locator("#tip")).to_contain_text("t03")
        expect(page.locator("#tip")).to_contain_text("loss: 5")
        page.mouse.down()
        page.mouse.move(chart.bounding_box()["x"] + x + 150, chart.bounding_box()["y"] + y - 80, steps=4)
        page.mouse.up()
        assert page.evaluate(X_RANGE) < whole / 3
        page.click("#zoom-reset")
        page.click("#zoom-in")
        assert page.evaluate(X_RANGE) == pytest.approx(whole * 2 / 3)
        page.check("#log")
        page.select_option("#metric", "acc")
        page.wait_for_selector("#chart[data-drawn='1']")
        assert np.nanmax(highlighted(page)) == pytest.approx(0.6)
        assert page.evaluate("plotView().model.y_scale.type") == "LogScale"
        expect(page.locator("#hidden-points")).to_contain_text("14 points at or below 0")


def test_seeds_on_a_dark_phone(sweep, opened):
    device = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark", "has_touch": True, "is_mobile": True}
    with opened(report_results(sweep, "loss", "min", over="seed"), **device) as page:
        answer = page.inner_text("#answer")
        assert "Its lowest loss is 2.00, as the mean of 3 seeds (95% interval " in answer
        assert summarize_results(sweep, "loss", "min", over="seed").attrs["verdict"] in answer
        assert highlighted(page) == [2, 5, 8, 11]
        band = page.evaluate("plotView().model.renderers[0].data_source.data.ys.at(-1)")
        assert min(band) == pytest.approx(-0.484138, abs=1e-5)
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_sweeps_are_told_apart(tmp_path, opened):
    for name, loss in [("old", 2), ("new", 1)]:
        trial(tmp_path / name / "t", [3, loss])
    with opened(report_results([tmp_path / "old", tmp_path / "new"], "loss", "min")) as page:
        expect(page.locator("#legend li")).to_have_text(["old", "new"])
        assert len({line["colour"] for line in page.evaluate(DRAWN)}) == 2


def test_users_text_stays_text(tmp_path, opened):
    root = tmp_path / "<b>{{1+1}}"
    trial(root / "a", [1], {HOSTILE: HOSTILE, "__proto__": "=cmd()"}, tags=[HOSTILE], **{HOSTILE: [1]})
    (root / "a").rename(root / "=1+1<i>")
    trial(root / "b", [2], {HOSTILE: "x", "__proto__": 1}, error=ValueError(HOSTILE), **{HOSTILE: [2]})
    with opened(report_results(root, HOSTILE, "min", title=HOSTILE, where=f"trial!='{HOSTILE}'")) as page:
        names(page).first.get_by_role("button").click()
        assert page.locator("main img, main b, main i").count() == 0
        for part in ("h1", "#answer", "#table", ".details", "#metric"):
            assert SHOWN in page.text_content(part)
        assert "</script><img" in page.text_content("#failures")
        with page.expect_download() as download:
            page.click("#download")
        with open(download.value.path(), encoding="utf-8-sig", newline="") as stream:
            row = next(csv.DictReader(stream))
        assert (row["trial"], row["config/__proto__"], row[f"config/{HOSTILE}"]) == ("'=1+1<i>", "'=cmd()", HOSTILE)


BIGGEST = sys.float_info.max
ODD_SWEEPS = {
    "one trial": ([([1], None)], "is the only"),
    "all NaN": ([([math.nan], None)] * 2, "There is no winner"),
    "infinite": (
        [([1, math.inf], None), ([-math.inf, 2], None), ([BIGGEST, -BIGGEST], None), ([10**400], None)],
        "2 of 4 trials diverged",
    ),
    "all failed": ([([1, 2], OSError("full"))] * 2, "2 trials: 2 failed"),
    "no results": ([([], OSError("full"))] * 2, "There is no winner"),
}


@pytest.mark.parametrize("over", [None, "trial"])
@pytest.mark.parametrize("case", ODD_SWEEPS)
def test_odd_sweeps_give_a_sensible_page(case, over, tmp_path, opened):
    trials, expected = ODD_SWEEPS[case]
    for n, (losses, error) in enumerate(trials):
        trial(tmp_path / "exp" / f"t{n}", losses, {"n": n} if case != "all NaN" else {}, error=error)
    with opened(report_results(tmp_path / "exp", "loss", "min", over=over)) as page:
        assert expected in page.inner_text("#answer")
        assert page.locator("#parameters").count() == (case not in ("one trial", "all NaN"))
        assert names(page).count() >= 1


def test_pbt(tmp_path, opened):
    trial(tmp_path / "exp" / "donor", [5, 4, 3], {"lr": 1}, saves=[2])
    checkpoint = str(tmp_path / "exp" / "donor" / "checkpoint_000002")
    run = trial(tmp_path / "exp" / "taker", [9, 9, 9], {"lr": 9}, done=False)
    run.exploit("donor", 2, {"lr": 2})
    run.log({"training_iteration": 3, "loss": 1})
    run.close()
    with opened(report_results(tmp_path / "exp", "loss", "min")) as page:
        rows = [row.split() for row in page.locator("#schedule tbody tr").all_inner_texts()]
        assert rows == [["donor", "1", "2", "4", "1"], ["taker", "3", "3", "1", "2"]]
        assert "taker took over from donor at its step 2" in page.text_content("#pbt")
        assert page.locator(".handover").count() == 1
        assert checkpoint in page.inner_text("#answer")


def test_it_shows_inline_in_a_notebook(report, opened):
    with opened(f'<link rel="icon" href="data:,">{report._repr_html_()}') as page:
        frame = page.frame_locator("iframe")
        expect(frame.locator("#chart[data-drawn]")).to_be_visible()
        expect(frame.locator("#answer")).to_contain_text("did best")


def page_data(report):
    return json.loads(report.html.partition('type="application/json">')[2].partition("</script>")[0])


def write_noise(root, trials, results, metrics):
    random = np.random.default_rng(0)
    for n in range(trials):
        (root / f"t{n}").mkdir(parents=True)
        frame = pd.DataFrame(random.normal(size=(results, metrics))).add_prefix("m")
        frame["timesteps_total"] = random.integers(100, 1000, results).cumsum()
        frame.to_csv(root / f"t{n}" / "progress.csv", index=False)
        (root / f"t{n}" / "params.json").write_text(json.dumps({"group": n // 2, "seed": n % 2}))
    return frame


@pytest.mark.parametrize("over", [None, "seed"])
def test_200_trials_of_500_results_take_under_8_mb(over, tmp_path):
    write_noise(tmp_path, 200, 500, 8)
    assert len(report_results(tmp_path, "m0", "min", over=over).html.encode()) < 8e6


def test_long_curves_keep_their_extremes_and_the_page_says_what_it_lacks(tmp_path):
    frame = write_noise(tmp_path, 1, 20_000, 10)
    report = report_results(tmp_path, "m0", "min", include="m9")
    data = page_data(report)
    kind, encoded = data["arrays"][data["metrics"][0]["trials"][0][1]].split(":")
    values, exact = np.frombuffer(base64.b64decode(encoded), kind), frame["m0"]
    assert len(values) <= 2000
    assert [values.min(), values.max(), values[-1]] == pytest.approx([exact.min(), exact.max(), exact.iloc[-1]])
    assert float(data["columns"][0]["exact"][0]) == exact.min()
    assert [metric["name"] for metric in data["metrics"]] == ["m0", "m9", "m1", "m2", "m3", "m4", "m5"]
    assert "7 of 10 metrics; --include adds more. Long curves are thinned" in report.html


def test_the_command_and_what_it_could_not_read(tmp_path):
    trial(tmp_path / "a", [1])
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "result.json").symlink_to(tmp_path / "gone")
    line = ["report", tmp_path, "--metric", "loss", "--mode", "min", "-o", tmp_path / "out.html"]
    assert "as unreadable: b (" in command(*line).stderr.splitlines()[-1]
    assert "Left out 1 of 2 runs as unreadable: b (" in (tmp_path / "out.html").read_text()
    assert "--force" in command(*line).stderr


def test_without_the_extra_it_says_what_to_install(sweep):
    code = """
        import sys, pytest, tune_loggers
        sys.modules["bokeh"] = sys.modules["sklearn"] = None
        for function in (tune_loggers.report_results, tune_loggers.parameter_importance):
            with pytest.raises(ImportError, match="'report' extra"):
                function(sys.argv[1], "loss", "min")
    """
    files.run_python(code, sweep)
