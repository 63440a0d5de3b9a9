"""What a reader asks of the report, in Chromium and in Firefox."""

import json
import math
from itertools import pairwise

import numpy as np
import pytest
from support import browsers
from support.answers import grid, rays_trial, trial
from support.conditions import FOUND, REFUSED, WARNED, make_sweep

from tune_loggers import Sweep, TF2Logger, UnifiedLogger, add_note

pytestmark = [pytest.mark.slow, pytest.mark.full]

BLUE, ORANGE = (pytest.approx([*colour, 255], abs=40) for colour in ([0x00, 0x72, 0xB2], [0xE6, 0x9F, 0x00]))


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request):
    with browsers.started(request.param) as browser:
        yield browser


@pytest.fixture
def show(page, tmp_path):
    def open_report(path=tmp_path, metric="loss", mode="min", width=1280, **options):
        sweep = Sweep(path, metric, mode, **options)
        page.open(sweep.report(), tmp_path / "page.html", width)
        return sweep

    return open_report


def losses(directory, values, config=None, steps=None, **more):
    rows = [
        {"loss": value, "timesteps_total": step, **more}
        for step, value in zip(steps or range(1, 10**6), values, strict=False)
    ]
    rays_trial(directory, rows, config or {})


def test_the_search_gives_what_where_gives(page, show, tmp_path):
    sweep = show(make_sweep(tmp_path), over=None)

    def found(query):
        return "".join(sorted(page.search(query)))

    assert {condition: found(condition) for condition in FOUND} == FOUND
    for condition, message in (REFUSED | WARNED | {"not failed": "has no “or” and no “not”"}).items():
        assert bool(found(condition)) == (condition in WARNED)
        assert message in page.text("#shown")
    queries = {
        sweep.verdict.partition(" did best")[0]: "d",
        "opt=adam and layers=1": "a",
        "lr=0.0123457, opt=adam": "d",
        "my note=big net finished": "a",
        "pong SGD": "c",
        "0.15": "be",
        "diverged": "b",
        "nan": "be",
        "None": "ac",
        "ValueError: lr=0.15 is too high": "e",
    }
    assert {query: found(query) for query in queries} == queries
    assert (found("nonsense"), "No trial has the word 'nonsense'" in page.text("#shown")) == ("", True)


def test_sorting_puts_numbers_held_as_text_in_order_and_scrolls_back(page, show, tmp_path):
    decays = ["1e-3", "5e-4", "0.01", "2e-5", *(f"{n}.5" for n in range(1, 40))]
    for n, decay in enumerate(decays):
        losses(tmp_path / f"t{n}", [n], {"decay": decay})
    show()
    page.click("#more")
    page.run("() => { document.getElementById('rows').scrollTop = 300 }")
    page.click("#table th:last-child button")
    assert page.texts("#table td > button")[:5] == ["t3", "t1", "t0", "t2", "t4"]
    assert page.run("() => document.getElementById('rows').scrollTop") == 0


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_sweep_keeps_its_colour_and_its_place_in_the_legend(page, show, tmp_path, seeds):
    for name, level in (("new", 10), ("old", 20)):
        for lr in range(8):
            for seed in range(seeds):
                losses(tmp_path / name / f"{lr}_{seed}", [level + lr + seed / 1e3] * 3, {"lr": lr, "seed": seed})
    show()
    assert page.texts("#legend li")[:2] == ["new", "old"]
    for name in ("old/0_0", "new/0_0") if seeds == 1 else ("old: lr=0", "new: lr=0"):
        page.tick(name)
    assert (page.painted(1.5, 10), page.painted(1.5, 20)) == (BLUE, ORANGE)


def test_no_tick_repeats_a_colour(page, show, tmp_path):
    for n in range(10):
        losses(tmp_path / f"t{n}", [n, n], {"n": n})
    show()
    for n in range(10):
        page.tick(f"t{n}")
    colours = page.run("() => [...document.querySelectorAll('#legend .swatch')].map((one) => one.style.color)")
    assert len(set(colours)) == len(colours) == 10


def test_a_trial_that_diverged_after_a_good_start_never_looks_good(page, show, tmp_path):
    for n, curve in enumerate([[3, 0.1, math.nan], [3, 2, 1], [3, 2.5, 2]]):
        trial(tmp_path / f"t{n}", curve, {"lr": n})
    show()
    page.tick("t0")
    for chart in ("#parallel", "#scatter"):
        page.box(chart, scrolls=True)
        page.settle()
        assert [text.split(")")[0] for text in page.texts(f"{chart} .lost[color='var(--bad)']")] == [
            "t0 (finished, diverged"
        ] * 2
    assert page.texts("#table td.bad") == ["finished, diverged"]
    assert page.texts("#legend li:has(.dashed)") == ["t0 (finished, diverged): lr=0"]


def test_the_first_view_and_each_zoom_show_the_curves_that_matter(page, show, tmp_path):
    steps = np.arange(1, 101)
    for n in range(20):
        losses(tmp_path / f"t{n}", (0.1 + n / 1000 + 2 / steps).tolist(), {"n": n})
    losses(tmp_path / "high", [16] * 100, {"n": 20})
    show()
    assert page.ranges()["y"][1] < 2.5
    assert "1 trial, as far as 16" in page.text("#outside")
    page.drag("#plot", (0.5, 0.3), (0.7, 0.31), (0.9, 0.325))
    assert page.ranges() == {"x": pytest.approx([50.5, 92.5], abs=1), "y": pytest.approx([0.12, 0.16], abs=0.005)}
    page.drag("#plot", (0.5, 0.01), (0.6, 0.3), (0.7, 0.6))
    assert page.ranges()["y"][0] > 0.13
    page.click("#zoom-reset")
    for _ in range(3):
        page.click("#zoom-in")
    assert page.ranges()["y"] == pytest.approx([0.13, 0.177], abs=0.005)
    page.search("high")
    assert page.ranges()["y"][1] > 16


def test_hover_has_enough_digits(page, show, tmp_path):
    rays_trial(tmp_path / "t", [{"loss": 0.9996, "frames": 49_383_329 + 7_000_001 * n} for n in range(20)], {})
    show(metric=["loss", "frames"])
    page.set("#smooth", 2)
    assert page.tooltip(10, 0.9996)[-1] == "loss: 0.9996 (smoothed)"
    page.set("#smooth", 0)
    page.set("#metric", "frames")
    assert page.tooltip(1, 49_383_329)[-1] == "frames: 49,383,329"


def test_the_end_of_a_mean_that_lacks_seeds_is_marked(page, show, tmp_path):
    for seed, length in enumerate((100, 99, 95)):
        losses(tmp_path / f"t{seed}", [10 * seed] * length, {"seed": seed})
    show()
    assert "⋯ a mean of fewer seeds" in page.texts("#legend li")
    solid, dotted = (
        [page.painted(step, value)[3] for step in np.linspace(start, start + 2, 12)]
        for start, value in ((50, 10), (96.5, 5))
    )
    assert min(solid) > 200 > np.mean(dotted)


def test_the_pictures_of_two_ticked_configs_are_side_by_side(page, show, tmp_path):
    for lr in (1, 2):
        for seed in range(5):
            with UnifiedLogger({"lr": lr, "seed": seed}, tmp_path / f"{lr}_{seed}", loggers=[TF2Logger]) as logger:
                logger.on_result({"loss": lr + seed / 10, "sample": np.zeros((3, 8, 8), np.uint8)})
    show()
    page.tick("lr=1")
    page.tick("lr=2")
    assert page.texts("#gallery strong")[:4] == ["1_0", "2_0", "1_1", "2_1"]


def test_each_listed_value_has_its_own_place(page, show, tmp_path):
    for n, (wd, gamma) in enumerate((wd, gamma) for wd in (0, 1e-5, 1e-4, 1e-2) for gamma in (0.9, 0.999, 0.9999)):
        losses(tmp_path / f"t{n}", [n], {"wd": wd, "gamma": gamma})
    show()
    script = "() => [...document.querySelectorAll('#parallel text')]"
    script += ".map((one) => [one.firstChild.data, +one.getAttribute('y')])"
    heights = dict(reversed(page.run(script)))
    for labels in (["0", "1e-05", "0.0001", "0.01"], ["0.9", "0.999", "0.9999"]):
        assert np.diff([heights[label] for label in labels]).max() < -50
        assert all(label in page.text("#scatter") for label in labels)
    page.drag(".handle", (0.5, 0.7), (0.5, 0.6), (0.5, 0.55))
    assert page.texts("#table td > button") == ["t3", "t4", "t5"]


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("seeds", [1, 2])
def test_of_ten_parameters_the_one_that_decides_comes_first(page, show, tmp_path, width, seeds):
    random = np.random.default_rng(0)
    for n in range(40):
        config = {f"a_long_name_of_parameter_{key}": random.random() for key in "abcdefghi"} | {"lr": random.random()}
        for seed in range(seeds):
            losses(
                tmp_path / f"train_2026-01-01_{n}_{seed}_with_a_long_name",
                [config["lr"] + seed / 1e4],
                config | {"seed": seed},
            )
    sweep = show(width=width)
    assert page.text(".lead") == sweep.verdict
    assert sweep.verdict.startswith(f"lr={sweep.best_config['lr']:g}, ")
    assert page.box(".lead")["bottom"] < 720
    if seeds == 1:
        assert page.texts("#table th")[2] == "lr"
        assert page.box("#table th:nth-child(3)")["right"] < page.run("() => innerWidth")
    else:
        assert page.texts("#table td > button")[0].startswith("lr=")
    assert page.texts("#legend li")[0].split(": ")[-1].startswith("lr=")
    script = "() => [...document.querySelectorAll('.axis-title')]"
    script += ".map((one) => [one.getBoundingClientRect().toJSON(), one.scrollHeight])"
    boxes, heights = zip(*page.run(script), strict=True)
    assert all(left["right"] <= right["left"] for left, right in pairwise(boxes))
    assert max(heights) <= boxes[0]["height"] + 1
    assert len(set(page.texts(".axis-title"))) == 11


def test_a_failure_opens_to_its_traceback_and_back_returns_to_the_link(page, show, tmp_path):
    def check_shapes():
        raise AssertionError

    trial(tmp_path / "good", [1], {"lr": 1})
    trial(tmp_path / "long", [2], {"lr": 2}, error=ValueError("x" * 2999 + "!"))
    with pytest.raises(AssertionError), UnifiedLogger({"lr": 3}, tmp_path / "bare"):
        check_shapes()
    show()
    assert page.texts("#failures summary code") == ["ValueError: " + "x" * 2000 + " [...]", "AssertionError"]
    page.click("#failures details:last-child summary")
    assert page.box("#failures [open] .traceback")["height"] > 50
    assert "in check_shapes" in page.text("#failures [open] .traceback")
    page.click("#failures [open] a")
    assert "in check_shapes" in page.text("#table .traceback")
    page.back()
    page.settle()
    assert page.texts("#table td > button") == ["good", "long", "bare"]
    page.click("#table tbody tr:nth-child(2) button")
    assert "x" * 2999 + "!" in page.text("#table .traceback")


def test_terms_are_explained_and_empty_sections_give_the_reason(page, show, tmp_path):
    show(grid(tmp_path, {1: [1, 1.1, 1.2], 2: [5, 5.2, 5.1]}))
    assert {"seed", "clearly", "p", "t-test", "95% interval"} <= set(page.texts("#answer .terms dt"))
    assert "peak, best stretch" in page.texts("#leaderboard .terms dt")
    assert "95% interval" in page.texts("#curves .terms dt")
    page.click("#answer .terms summary")
    assert page.box("#answer .terms dd")["height"] > 0
    assert Sweep(tmp_path, "loss", "min").suggest().attrs["verdict"] in page.text("#next")
    assert "No section “Failures”No trial failed." in page.text("#absent")


def test_a_beaten_config_that_lost_no_seed_has_its_own_badge(page, show, tmp_path):
    grid(tmp_path, {1: [1, 1.1, 1.2, 1.15], 2: [5, 5.2, 5.1, 5.3, 5.25]})
    trial(tmp_path / "lost", [], {"lr": 1, "seed": 4}, error=OSError("full"))
    show()
    assert page.texts("#table tbody td:nth-child(2)") == ["lr=1", "lr=2lost no seed"]
    assert "contenders are" not in page.text("#leaderboard")


def test_the_pareto_chart_follows_ticks_and_filters(page, show, tmp_path):
    for name, (loss, size) in {"a": (1, 9), "b": (2, 10), "c": (5, 1)}.items():
        trial(tmp_path / name, [loss], {"net": name}, size=[size])
    trial(tmp_path / "d", [0.5, math.nan], {"net": "d"}, size=[20, 20])
    show(metric=["loss", "size"], mode=["min", "min"])
    assert page.text("#pareto .lost").startswith("d (finished, diverged)")
    page.tick("b")
    page.search("net=a")
    page.box("#pareto", scrolls=True)
    page.settle()

    assert page.texts("#pareto circle.ticked") == ["b\nnet=b\nlowest loss: 2\nsize (min): 10"]
    assert [text[0] for text in page.texts("#pareto circle.filtered")] == ["d", "c"]
    assert page.texts("#pareto :is(.y-title, figcaption)") == ["↑ lowest loss (log)", "size (min) →"]


def test_the_stretch_memory_time_and_notes(page, show, tmp_path):
    noise = np.random.default_rng(0).normal(0, 1, 120)
    trial(tmp_path / "exp" / "t", (noise + 10 * (np.arange(120) < 60)).tolist(), {"lr": 1})
    trial(tmp_path / "exp" / "u", [20], {"lr": 2})
    samples = ({"time": 10 * n, "memory_bytes": n * 2**30, "memory_limit_bytes": 2**34} for n in range(1, 4))
    (tmp_path / "exp/t/system.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    add_note(tmp_path / "exp", "Old tokenizer")
    add_note(tmp_path / "exp" / "t", "Slow node")
    peak = show(tmp_path / "exp").leaderboard()["peak"][0]
    assert "Note: Old tokenizer" in page.text("#answer")
    assert page.search("slow") == ["t"]
    page.click("#table td > button")
    facts = dict(zip(page.texts(".details dt"), page.texts(".details dd"), strict=True))
    assert (facts["note"], facts["most memory"], facts["duration"]) == ("Slow node", "3.0 GB", "0s")
    first, last = (int(word) for word in facts["ranked by"].split() if word.isdigit())
    assert noise[first - 1 : last].mean() == pytest.approx(peak)
    assert min(page.painted(step, peak)[3] for step in range(first + 1, last)) > 50
    page.set("#metric", "machine: memory (GB)")
    assert page.tooltip(20, 3)[-2:] == ["seconds since its start: 20", "machine: memory (GB): 3"]


def test_each_task_has_its_own_means(page, show, tmp_path):
    for env, scale in (("Ant", 1), ("Hopper", 100)):
        for lr in (1, 2):
            for seed in range(3):
                losses(
                    tmp_path / f"{env}{lr}{seed}", [scale * (lr + seed / 10)] * 2, {"env": env, "lr": lr, "seed": seed}
                )
    show()
    assert page.texts("#environments tbody th") == ["Ant", "Hopper"]
    assert page.ranges()["y"][1] < 3
    assert page.texts(".axis-title")[-1].startswith("place with")
    page.search("env=Hopper")
    assert page.ranges()["y"][1] > 200
    page.search("")
    page.set("#task", "Hopper")
    assert page.tooltip(2, 110)[-1].startswith("loss: 110 ± ")


def test_a_confirmation_is_shown_beside_its_search(page, show, tmp_path):
    grid(tmp_path / "search", {1: [0.5], 2: [0.6], 3: [0.9]})
    for lr, values in {1: [1, 1.1, 1.2], 2: [2, 2.2, 2.1]}.items():
        for seed, value in enumerate(values, 10):
            trial(tmp_path / "confirm" / f"{lr}_{seed}", [value], {"lr": lr, "seed": seed})
    show()
    cells = page.texts("#confirmation tbody :is(th, td)")
    assert (cells[:3], cells[4:9], cells[-1]) == (
        ["lr=1", "0.5", "1.1"],
        ["3", "leads", "lr=2", "0.6", "2.1"],
        "behind",
    )


def test_a_mean_averages_a_seeds_values_at_one_step_as_a_plot_does(page, show, tmp_path):
    for seed in (0, 1):
        losses(tmp_path / f"t{seed}", [8, 2, 6, 1 + seed], {"seed": seed}, steps=[1, 2, 2, 3])
    (line,) = show().plot().axes[0].lines
    assert list(line.get_ydata()) == [8, 4, 1.5]
    assert any(text.startswith("loss: 4") for text in page.tooltip(2, 4))
