"""The report as its readers use it, in Chromium. ``test_report_in_both_browsers.py`` also has Firefox."""

import csv
import io
import math
import subprocess
import sys
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
from playwright.sync_api import expect
from support.answers import rays_trial, trial
from support.pages import (
    SCREENS,
    download,
    drag,
    launched_chromium,
    legend,
    names,
    open_page,
    painted,
    program,
    ranges,
    search,
    settle,
    tooltip,
)

from tune_loggers import TF2Logger, UnifiedLogger, report_results, summarize_results

pytestmark = [pytest.mark.slow, pytest.mark.full]

HOSTILE = "</script><img src=x onerror=alert(1)><!--{{7*7}}{% x %}$$a$$\u2028\x1b[31m"
SHOWN = HOSTILE.replace("\u2028", "\\u2028").replace("\x1b", "\\x1b")
FIRST_COLOUR = pytest.approx([0x00, 0x72, 0xB2], abs=12)


@pytest.fixture(scope="module")
def chromium():
    with launched_chromium() as browser:
        yield browser


@pytest.fixture
def opened(chromium, tmp_path):
    return partial(open_page, chromium, path=tmp_path / "page.html")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("report") / "exp"
    for n in range(12):
        config = {"lr": 10.0 ** -(n // 3), "seed": n % 3, "net": {"same": "wide"}}
        trial(root / f"t{n:02d}", [n + 4, n + 2, n + 1], config, saves=[3], acc=[0, n / 20, n / 10])
    for n in (1, 2):
        error = MemoryError(f"needs {n} GiB" + ", and more" * 60)
        trial(root / f"crashed{n}", [0.5], config | {"lr": 1.0, "seed": 2 + n}, error=error)
    trial(root / "never", [], {"lr": 1.0, "seed": 5}, error=KeyError("x"))
    return root


@pytest.fixture(scope="module")
def report(sweep):
    return report_results(sweep, "loss", "min", over=None)


@pytest.fixture(scope="module")
def seeds_report(sweep):
    return report_results(sweep, "loss", "min", over="seed")


@pytest.mark.parametrize("screen", SCREENS)
def test_the_main_path(screen, report, opened):
    with opened(report, screen=screen) as page:
        assert "(trial t00) did best: its lowest loss is 1 at step 3." in page.inner_text("#answer")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        whole = ranges(page)
        page.get_by_label("Highlight t08").click()
        page.click("#search")
        page.keyboard.type("lr=1e-1")
        expect(names(page)).to_have_text(["t03", "t04", "t05"])
        assert legend(page) == ["t08: lr=0.01, seed=2", "3 more"]
        assert ranges(page) == whole
        assert tooltip(page, 2, 10) == ["t08", "lr=0.01, seed=2", "training_iteration: 2", "loss: 10"]
        drag(page, page.locator("#plot"), (0.25, 0.25), (0.75, 0.75))
        zoomed = ranges(page)
        assert zoomed["x"] == pytest.approx([1.47, 2.53], abs=0.02)
        page.click("#log")
        page.fill("#search", "")
        assert ranges(page) == zoomed
        drag(page, page.get_by_label("Filter by lr"), (0.5, 0.98), (0.5, 0.8))
        expect(names(page)).to_have_text(["t09", "t10", "t11"])
        assert ranges(page) == zoomed
        assert legend(page)[0].startswith("t08")
        expect(page.locator("#parallel .ticked path")).to_have_count(1)
        page.click("#parameters .reset")
        expect(names(page)).to_have_count(10)
        assert (ranges(page), page.locator("input:checked").count()) == (whole, 0)


def test_the_answer_links_to_what_it_speaks_of(report, sweep, opened):
    with opened(report) as page:
        answer = page.inner_text("#answer")
        assert "15 trials: 12 finished, 3 failed." in answer
        assert str(sweep / "t00" / "checkpoint_000003") in answer
        sections = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
        assert sections == ["answer", "leaderboard", "curves", "parameters", "next", "failures"]
        failures = ["2 trials, with errors like MemoryError: needs 1 GiB", "1 trial KeyError: 'x'"]
        expect(page.locator("#failures summary")).to_contain_text(failures)
        expect(page.locator("#importance .evident td").first).to_have_text("lr")
        expect(page.locator("#scatter figcaption").first).to_have_text("lr (log)")
        for key in (*["Tab"] * page.locator("#answer a").count(), "Enter", "Tab"):  # The last link is to the errors.
            page.keyboard.press(key)
        expect(page.locator("#failures summary").first).to_be_focused()
        search(page, "t00")
        page.get_by_role("link", name="Show 3 trials").click()
        expect(names(page)).to_have_text(["crashed1", "crashed2", "never"])


def test_the_table_by_keyboard(report, sweep, opened, tmp_path):
    with opened(report) as page:
        page.press("#more", "Enter")
        expect(page.get_by_label("Highlight t10")).to_be_focused()
        expect(names(page)).to_have_text([*(f"t{n:02d}" for n in range(12)), "crashed1", "crashed2", "never"])
        header = page.locator("th button", has_text="best").first
        box = header.bounding_box()
        header.press("Enter")
        expect(names(page).first).to_have_text("crashed1")
        page.keyboard.press("Enter")
        expect(names(page).first).to_have_text("t11")
        expect(names(page).last).to_have_text("never")
        assert search(page, "lr=0.01 seed=2") == ["t08"]
        assert header.bounding_box()["x"] == box["x"]
        names(page).press("Enter")
        expect(page.locator(".details")).to_contain_text("net/samewide")
        summarize_results(sweep, "loss", "min", tmp_path / "summary.csv", over=None)
        assert download(page, "leaderboard.csv") == (tmp_path / "summary.csv").read_bytes()
        page.click("#leaderboard .reset")
        assert (
            page.locator("#rows").bounding_box()["height"]
            > 10 * page.locator("#table tr").first.bounding_box()["height"]
        )
        page.get_by_label("Filter by lr").press("ArrowUp")
        expect(names(page)).to_have_text(["t00", "t01", "t02", "crashed1", "crashed2", "never"])


def test_every_seed_can_be_reached(seeds_report, sweep, opened, tmp_path):
    with opened(seeds_report) as page:
        assert summarize_results(sweep, "loss", "min", over="seed").attrs["verdict"] in page.inner_text("#answer")
        assert tooltip(page, 3, 2) == ["lr=1", "training_iteration: 3", "loss: 2 ± 2.48, of 3 seeds"]
        assert search(page, "failed") == ["lr=1"]
        names(page).click()
        seed = page.locator(".seed", has_text="crashed2")
        expect(seed).to_contain_text("lr=1, seed=4 · failed")
        expect(seed).to_contain_text("needs 2 GiB")
        seed.locator("summary").click()
        expect(seed.locator("dl").last).to_contain_text("seed4")
        page.get_by_label("Highlight t02").click()
        assert painted(page, 2, 4) == FIRST_COLOUR
        assert tooltip(page, 2, 4)[0] == "t02"
        failures = [" ".join(text.split()[:3]) for text in page.locator("#failures li").all_text_contents()]
        assert failures == ["crashed1 lr=1, seed=3", "crashed2 lr=1, seed=4", "never lr=1, seed=5"]
        summarize_results(sweep, "loss", "min", tmp_path / "summary.csv", over=None)
        assert download(page, "trials.csv") == (tmp_path / "summary.csv").read_bytes()


def test_long_errors_on_a_phone(seeds_report, opened):
    with opened(seeds_report, screen="phone") as page:
        page.get_by_role("link", name="Show 3 trials").tap()
        page.locator("#failures summary").first.tap()
        items = page.locator(".seed:has(.error), #failures [open] li").all()
        assert len(items) == 5
        for item in items:
            error = item.locator(".error").bounding_box()
            assert error["x"] >= 0
            assert error["x"] + error["width"] <= 375
            assert item.bounding_box()["height"] < 150


def test_contenders_and_the_pareto_front_are_marked(tmp_path, opened):
    for name, (loss, size) in {"a": (1, 9), "b": (1.1, 10), "c": (50, 1)}.items():
        for seed, noise in enumerate((0, 1, 2) if name == "a" else (2, 1, 0)):
            trial(tmp_path / f"{name}{seed}", [loss + noise], {"net": name, "seed": seed}, size=[size])
    with opened(report_results(tmp_path, ["loss", "size"], ["min", "min"], over="seed")) as page:
        expect(page.locator("#table td:nth-child(2)")).to_have_text(
            ["net=acontenderpareto", "net=bcontender", "net=cpareto"]
        )
        page.get_by_role("link", name="Show the 2 contenders").click()
        expect(names(page)).to_have_text(["net=a", "net=b"])
        assert search(page, "pareto") == ["net=a"]
        expect(page.locator("#pareto .front")).to_have_count(2)


def test_long_labels_are_told_apart(tmp_path, opened):
    for n in range(3):
        trial(tmp_path / f"t{n}", [n], {"model": f"{'models/large/' * 9}v{n}{'/final' * 12}", "seed": 0})
    with opened(report_results(tmp_path, "loss", "min", over="seed")) as page:
        ticks = page.eval_on_selector_all("#scatter text", "all => all.map(one => one.firstChild.data)")
        for texts in (names(page).all_inner_texts(), legend(page), ticks[-3:]):
            assert all(f"v{n}" in text and len(text) <= 90 for n, text in zip(range(3), texts, strict=True)), texts


def test_smoothing_is_of_the_logged_values(tmp_path, opened):
    spikes = np.where(np.arange(20_000) % 10 == 0, 4.0, 0.0)
    rays_trial(tmp_path / "long", [{"loss": v, "timesteps_total": 64 * n} for n, v in enumerate(spikes, 1)], {})
    short = {400_000: 3, 800_000: 1, 1_280_000: 2}
    rays_trial(tmp_path / "short", [{"loss": v, "timesteps_total": step} for step, v in short.items()], {})
    with opened(report_results(tmp_path, "loss", "min", over=None)) as page:
        assert tooltip(page, 1_280_000, 2) == ["short", "timesteps_total: 1,280,000", "loss: 2"]
        page.press("#smooth", "End")
        for name, values in {"long": spikes, "short": list(short.values())}.items():
            expected = pd.Series(values).ewm(alpha=0.01).mean()
            shown, step, value = tooltip(page, 1_280_000, expected.iloc[-1])
            row = int(step.split()[1].replace(",", "")) // 64 - 1 if name == "long" else 2
            assert (shown, float(value.split()[1])) == (name, pytest.approx(expected[row], rel=0.003))
        assert painted(page, 600_000, 0.4)


def test_outliers_are_left_out_and_marked(tmp_path, opened):
    for name, losses in {"a": [3, 2, 1, 1], "b": [3, 2.5, 2, 2], "wild": [3, 20, 1e6, 1e12]}.items():
        trial(tmp_path / name, losses, {"name": name})
    with opened(report_results(tmp_path, "loss", "min", rank_by="last")) as page:
        assert ranges(page)["y"] == pytest.approx([1, 3], abs=0.1)
        expect(page.locator("#outside")).to_have_text("The range leaves out outliers of 1 trial, as far as 1e+12.")
        assert "▲ above the range" in legend(page)
        assert tooltip(page, 4, 3.05)[-1] == "loss: 1e+12"
        assert ">" in page.text_content("#scatter")
        page.click("#outliers")
        assert ranges(page)["y"][1] > 1e12
    for name, returns in {"a": [0, 1], "b": [1, 1], "winner": [0, 500]}.items():
        trial(tmp_path / "rl" / name, returns)
    with opened(report_results(tmp_path / "rl", "loss", "max", over=None)) as page:
        assert ranges(page)["y"][1] > 500


@pytest.mark.parametrize("over", [None, "trial"])
@pytest.mark.parametrize("length", [10, 3000], ids=["whole", "thinned"])
def test_a_stretch_of_nan_stays_a_gap(length, over, tmp_path, opened):
    rays_trial(tmp_path / "a", [{"loss": loss} for loss in [1] * length + [math.nan] * length + [1] * length], {})
    with opened(report_results(tmp_path, "loss", "min", over=over)) as page:
        for key in ("Home", "End"):
            page.press("#smooth", key)
            assert [bool(painted(page, share * length, 1)) for share in (0.5, 1.5, 2.5)] == [True, False, True]
            assert legend(page)[-1].endswith("NaN or infinity follows")


def test_a_tick_among_many_is_on_top(tmp_path, opened):
    for n in range(300):
        rays_trial(tmp_path / f"t{n}", [{"loss": n}, {"loss": 150}, {"loss": 300 - n / 2}], {})
    with opened(report_results(tmp_path, "loss", "min", over=None)) as page:
        search(page, "trial=t149")
        page.get_by_label("Highlight t149").click()
        search(page, "")
        assert legend(page) == ["t149", "299 more"]
        assert painted(page, 2, 150) == FIRST_COLOUR


def test_other_metrics_and_the_log_scale(report, opened):
    with opened(report) as page:
        page.click("#zoom-in")
        steps = ranges(page)["x"]
        page.check("#log")
        page.select_option("#metric", "acc")
        assert ranges(page) == {"x": steps, "y": pytest.approx([0.05, 1], rel=0.1)}
        expect(page.locator("#outside")).to_contain_text("14 points at or below 0")
        page.press("#plot", "ArrowRight")
        assert ranges(page)["x"][0] > steps[0]


def test_sweeps_are_told_apart(tmp_path, opened):
    for name, loss in [("old", 2), ("new", 1)]:
        trial(tmp_path / name / "t", [3, loss])
    with opened(report_results([tmp_path / "old", tmp_path / "new"], "loss", "min")) as page:
        assert legend(page) == ["old", "new", "1. new/t", "2. old/t"]
        assert painted(page, 1.5, 2.5) == FIRST_COLOUR != painted(page, 1.5, 2)


RED_OF_PICTURES = """all => Promise.all(all.map(async (image) => {
    await image.decode();
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0);
    return context.getImageData(0, 0, 1, 1).data[0];
}))"""


def test_pictures_side_by_side(tmp_path, opened):
    for n in range(3):
        with UnifiedLogger({"n": n}, tmp_path / f"t{n}", loggers=[TF2Logger]) as logger:
            for step in range(1, 4 - (n == 2)):
                picture = np.full((3, 8, 8), 10 * step + n, np.uint8)
                logger.on_result({"training_iteration": step, "loss": n, "sample": picture})
    trial(tmp_path / "without", [5], {"n": 3})
    with opened(report_results(tmp_path, "loss", "min", over=None)) as page:
        assert page.eval_on_selector_all("#gallery img", RED_OF_PICTURES) == [30, 31, 22]
        for name in ("t2", "t0", "without"):
            page.get_by_label(f"Highlight {name}").click()
        expect(page.locator("#gallery figure")).to_contain_text(["t2, step 2", "t0, step 3", "no such picture"])
        page.press("#picture-step", "Home")
        assert page.eval_on_selector_all("#gallery img", RED_OF_PICTURES) == [12, 10]


@pytest.fixture
def hostile(tmp_path):
    root = tmp_path / "<b>{{1+1}}"
    trial(root / "a", [1], {HOSTILE: HOSTILE, "__proto__": "=1+2"}, tags=[HOSTILE], **{HOSTILE: [1]})
    (root / "a").rename(root / "=1+1<i>")
    trial(root / "b", [2], {HOSTILE: "é, ü", "__proto__": "@SUM(1)"}, error=ValueError(HOSTILE), **{HOSTILE: [2]})
    return report_results(root, HOSTILE, "min", title=HOSTILE, where=f"trial!='{HOSTILE}'")


def test_users_text_stays_text(hostile, opened):
    with opened(hostile) as page:
        names(page).first.click()
        assert page.locator("main img, main b, main i").count() == 0
        for part in ("h1", "#answer", "#table", ".details", "#metric"):
            assert SHOWN in page.text_content(part)
        assert "</script><img" in page.text_content("#failures")
        row = next(csv.DictReader(io.StringIO(download(page, "leaderboard.csv").decode("utf-8-sig"), newline="")))
        assert (row["trial"], row["config/__proto__"], row[f"config/{HOSTILE}"]) == ("'=1+1<i>", "'=1+2", HOSTILE)


def test_users_text_stays_text_in_libreoffice(hostile, opened, tmp_path):
    office = program("soffice", "libreoffice")
    with opened(hostile) as page:
        (tmp_path / "board.csv").write_bytes(download(page, "leaderboard.csv"))
    (tmp_path / "unescaped.csv").write_text("=1+2\n")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    as_utf8 = "--infilter=CSV:44,34,76"  # Without its dialog, LibreOffice does not look for the byte order mark.
    line = [office, profile, "--headless", as_utf8, "--convert-to", "xlsx", "board.csv", "unescaped.csv"]
    subprocess.run(line, cwd=tmp_path, check=True, capture_output=True)
    assert openpyxl.load_workbook(tmp_path / "unescaped.xlsx").active["A1"].data_type == "f"
    cells = [cell for row in openpyxl.load_workbook(tmp_path / "board.xlsx").active for cell in row]
    assert not [cell.value for cell in cells if cell.data_type == "f"]
    assert {"'=1+1<i>", "'=1+2", "'@SUM(1)", "é, ü"} <= {cell.value for cell in cells}


BIGGEST = sys.float_info.max
ODD_SWEEPS = {
    "one trial": ([([1], None)], "is the only"),
    "all NaN": ([([math.nan], None)] * 2, "There is no winner"),
    "infinite": (
        [([1, math.inf], None), ([-math.inf, 2], None), ([BIGGEST, -BIGGEST], None), ([10**400], None)],
        "2 of 4 trials diverged",
    ),
    "all failed": ([([1, 2], OSError("full"))] * 2, "2 trials: 2 failed"),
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
        page.locator("#table input").first.click()
        if case != "all NaN":
            page.click("#log")
            page.press("#smooth", "End")
        settle(page)


@pytest.mark.parametrize(
    ("new_lr", "schedule"), [(2, ["donor 1 2 4 1", "taker 3 3 1 2"]), (1, ["donor → taker 1 3 1 1"])]
)
def test_pbt(new_lr, schedule, tmp_path, opened):
    trial(tmp_path / "exp" / "donor", [5, 4, 3], {"lr": 1}, saves=[2])
    run = trial(tmp_path / "exp" / "taker", [9, 9, 9], {"lr": 9}, done=False)
    run.exploit("donor", 2, {"lr": new_lr})
    run.log({"training_iteration": 3, "loss": 1})
    run.close()
    with opened(report_results(tmp_path / "exp", "loss", "min", over=None)) as page:
        assert [" ".join(row.split()) for row in page.locator("#schedule tbody tr").all_inner_texts()] == schedule
        assert "taker went on from the weights of donor at its step 2" in page.text_content("#pbt")
        assert page.locator(".exploit").count() == 1
        assert "◆ went on from other weights" in legend(page)
        assert str(tmp_path / "exp" / "donor" / "checkpoint_000002") in page.inner_text("#answer")


def test_it_shows_inline_in_a_notebook(report, opened):
    with opened(f'<link rel="icon" href="data:,">{report._repr_html_()}') as page:
        frame = page.frame_locator("iframe")
        frame.get_by_role("link", name="Show 3 trials").click()
        expect(frame.locator("#legend")).to_contain_text("crashed1 (failed)")
