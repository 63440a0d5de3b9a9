"""The questions on a large sweep: a refresh of ``status --watch``, importance, and the report."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import orjson
from playwright.sync_api import sync_playwright

from benchmarks.measure import Stopwatch, duration, report, scaled
from tune_loggers import Sweep, parameter_importance, read_results, report_results

OWN_METRICS = ["loss", "m1", "m2", "m3", "m4", "m5"]


def write_sweep(root, trials, results, metrics):
    """The six metrics that a report shows differ in every trial. The others' text is made once, to save time."""
    random = np.random.default_rng(0)
    others = random.random((results, metrics - len(OWN_METRICS))).round(3).tolist()
    ends = [orjson.dumps({f"x{k}": value for k, value in enumerate(row)})[1:] + b"\n" for row in others]
    decay = np.exp(-5 * np.arange(results) / results)[:, None]
    for trial in range(trials):
        (directory := root / f"t{trial:04d}").mkdir(parents=True)
        lr = 10 ** random.uniform(-5, -1)
        config = {"lr": lr, "net": f"net{random.integers(3)}", **{f"p{k}": random.random() for k in range(6)}}
        (directory / "params.json").write_text(json.dumps(config))
        values = (np.log10(lr) + 3) ** 2 / 4 + decay + random.normal(0, 0.05, (results, len(OWN_METRICS)))
        rows = (
            dict(zip(OWN_METRICS, row, strict=True), training_iteration=n) for n, row in enumerate(values.tolist(), 1)
        )
        lines = (orjson.dumps(row)[:-1] + b"," + end for row, end in zip(rows, ends, strict=True))
        (directory / "result.json").write_bytes(b"".join(lines))
    return root


def watch(root):
    def refresh():
        with Stopwatch() as clock:
            view.refresh()
            view.lines(100, 50)
        return clock.seconds

    view = Sweep(root, "loss", "min")._status(None)
    first, later = refresh(), []
    for _ in range(5):
        for path in sorted(root.glob("*/result.json"))[:10]:
            with open(path, "a") as log:
                log.write('{"loss": 1.0}\n')
        later.append(refresh())
    report("status --watch, refreshing 1,000 trials of which 10 grew", "the first read", first, np.median(later))


def importance(root):
    with Stopwatch() as clock:
        frame = parameter_importance(root, "loss", "min")
    if len(list(root.iterdir())) > 10 and not (frame["parameter"][0] == "lr" and frame["evident"][0]):
        raise SystemExit("The planted effect was not found.")
    print(f"parameter_importance, 1,000 trials of 8 parameters, with reading: {duration(clock.seconds)}", flush=True)


def build(root, what):
    with Stopwatch() as building:
        made = report_results(root, "loss", "min", root / "report.html")
    data = json.loads(made.html.partition('type="application/json">')[2].partition("</script>")[0])
    with Stopwatch() as reading:
        read_results(root, include=[metric["name"] for metric in data["metrics"]])
    size = f"{os.path.getsize(made.path) / 1e6:.1f} MB with {len(data['metrics'])} metrics"
    times = f"built in {duration(building.seconds)}; reading those metrics: {duration(reading.seconds)}"
    print(f"report, {what}: {size}; {times}; {in_browser(Path(made.path))}", flush=True)


# From the event to the end of the frame that shows its result.
RESPONSE = """async ([selector, text]) => {
    const [element, start] = [document.querySelector(selector), performance.now()];
    if (text === null) element.click();
    else Object.assign(element, { value: text }).dispatchEvent(new Event("input"));
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    await new Promise(setTimeout);
    return (performance.now() - start) / 1000;
}"""


def in_browser(path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-headless-shell")):
        return "not opened, for want of chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1920, "height": 1600})  # The table and the curves are in view.
        page.evaluate("1")
        with Stopwatch() as drawing:
            page.goto(path.as_uri())
            page.wait_for_selector("#plot[data-ranges]")
        tick = np.median([page.evaluate(RESPONSE, ["#table input", None]) for _ in range(5)])
        # Each of these keeps most of the trials, which is the slow case.
        search = np.median([page.evaluate(RESPONSE, ["#search", f"p{k}>0.05"]) for k in range(5)])
    return f"first drawing: {duration(drawing.seconds)}; a tick: {duration(tick)}; a filter: {duration(search)}"


def run():
    with tempfile.TemporaryDirectory() as root:
        many = write_sweep(Path(root, "many"), scaled(1000), scaled(200), 50)
        importance(many)
        watch(many)
        build(write_sweep(Path(root, "medium"), scaled(200), scaled(500), 20), "200 trials of 500 results")
        large = write_sweep(Path(root, "large"), scaled(1000), scaled(1000), 100)
        build(large, "1,000 trials of 1,000 results of 100 metrics")
