"""A report in a real browser that is offline, used as a reader uses it."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

SCREENS = {
    "phone": {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark", "has_touch": True, "is_mobile": True},
    "laptop": {"viewport": {"width": 1366, "height": 768}},
    "monitor": {"viewport": {"width": 2560, "height": 1300}},
}
_PAINTED = """([id, x, y]) => {
    const copy = new OffscreenCanvas(3, 3).getContext("2d");
    copy.drawImage(document.getElementById(id), 1 - x, 1 - y);
    const pixels = copy.getImageData(0, 0, 3, 3).data;
    const opacities = [...pixels.filter((_, at) => at % 4 == 3)];
    const at = 4 * opacities.indexOf(Math.max(...opacities));
    return pixels[at + 3] > 100 ? [...pixels.slice(at, at + 3)] : null;
}"""


def program(*names):
    """The path of the first of these on PATH. Without one the test is skipped, but in CI it fails."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    in_ci = os.environ.get("CI") or os.environ.get("__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI")  # Tox renames it.
    return (pytest.fail if in_ci else pytest.skip)(f"There is no {names[0]} on PATH.")


@contextmanager
def launched_chromium():
    path = program("chromium-headless-shell", "chromium", "chromium-browser")  # The first opens a page quickest.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def open_page(browser, report, path, screen="laptop"):
    """Afterwards the page must have made no request, and shown no error, warning or dialog."""
    path.write_text(getattr(report, "html", report), encoding="utf-8")
    trouble = []
    with browser.new_context(offline=True, **SCREENS[screen]) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        try:
            page.goto(path.as_uri())
            settle(page)
            yield page
        finally:
            assert trouble == []


def settle(page):
    """Wait until the page has drawn what was last asked of it."""
    page.wait_for_selector("#plot[aria-busy=true]", state="detached")
    page.evaluate("async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }")


def names(page):
    return page.locator("#table > tbody > tr > td:nth-child(2) > button")


def search(page, text):
    page.fill("#search", text)
    return names(page).all_inner_texts()


def legend(page):
    settle(page)
    return page.locator("#legend li").all_inner_texts()


def ranges(page):
    settle(page)
    return json.loads(page.get_attribute("#plot", "data-ranges"))


def place(page, step, value):
    """Of a point in the chart, in pixels from its corner, on a linear scale."""
    (left, right), (bottom, top) = ranges(page).values()
    box = page.locator("#plot").bounding_box()
    return {"x": box["width"] * (step - left) / (right - left), "y": box["height"] * (top - value) / (top - bottom)}


def painted(page, step, value, canvas="front"):
    """The colour at a point of the chart, or None."""
    return page.evaluate(_PAINTED, [canvas, *map(round, place(page, step, value).values())])


def tooltip(page, step, value):
    page.hover("#plot", position=place(page, step, value))
    return page.inner_text("#tip").splitlines()


def drag(page, element, start, end):
    """From and to shares of the element's width and height. It must stay under the pointer throughout."""
    element.scroll_into_view_if_needed()
    box = element.bounding_box()

    def move(x, y, steps):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=steps)
        settle(page)
        assert element.bounding_box() == box

    move(*start, 1)
    page.mouse.down()
    move((start[0] + end[0]) / 2, (start[1] + end[1]) / 2, 2)
    move(*end, 2)
    page.mouse.up()
    move(*end, 1)


def download(page, name):
    with page.expect_download() as started:
        page.click(f"[data-download='{name}']")
    return started.value.path().read_bytes()


def page_data(report):
    return json.loads(report.html.partition('type="application/json">')[2].partition("</script>")[0])
