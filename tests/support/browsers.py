"""Chromium and Firefox behind the same few calls. Playwright drives only its own Firefox, so that one has Selenium."""

import json
from contextlib import contextmanager

from support.pages import launched_chromium, program

_WATCH_ERRORS = (
    "<script>errors = []; onerror = onunhandledrejection = (e) => errors.push(String(e.reason ?? e))</script>"
)
_SETTLE = """async () => {
    do for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
    while (document.querySelector("#plot[aria-busy=true]"));
    return errors;
}"""
_BOX = """(selector, scrolls) => {
    const element = document.querySelector(selector);
    if (scrolls) element.scrollIntoView({block: "center", inline: "nearest"});
    return element.getBoundingClientRect().toJSON();
}"""
_COLOUR = """(x, y) => {
    const copy = new OffscreenCanvas(3, 3).getContext("2d");
    copy.drawImage(document.getElementById("front"), 1 - x, 1 - y);
    const pixels = copy.getImageData(0, 0, 3, 3).data;
    const at = [...Array(9).keys()].sort((a, b) => pixels[4 * b + 3] - pixels[4 * a + 3])[0];
    return [...pixels.slice(4 * at, 4 * at + 4)];
}"""


class Browser:
    """A subclass has ``_load``, ``run``, ``back`` and ``_pointer``."""

    def open(self, report, path, width=1280):
        path.write_text(report.html.replace("<head>", f"<head>{_WATCH_ERRORS}", 1), encoding="utf-8")
        self._load(path.as_uri(), width)
        self.settle()

    def settle(self):
        assert self.run(_SETTLE) == []

    def texts(self, selector):
        return self.run("(s) => [...document.querySelectorAll(s)].map((one) => one.textContent.trim())", selector)

    def text(self, selector):
        return " ".join(" ".join(self.texts(selector)).split())

    def box(self, selector, scrolls=False):
        return self.run(_BOX, selector, scrolls)

    def drag(self, selector, *places):
        """With the button held through these shares of the element's width and height. One place is a click."""
        self._pointer(self._pixels(selector, places), presses=True)
        self.settle()

    def click(self, selector):
        self.drag(selector, (0.5, 0.5))

    def tick(self, name):
        self.click(f"[aria-label='Highlight {name}']")

    def set(self, selector, value):
        script = """(selector, value) => {
            const element = Object.assign(document.querySelector(selector), {value});
            for (const name of ["input", "change"]) element.dispatchEvent(new Event(name));
        }"""
        self.run(script, selector, value)
        self.settle()

    def search(self, text):
        self.set("#search", text)
        return self.texts("#table td > button")

    def ranges(self):
        return json.loads(self.run("() => document.getElementById('plot').dataset.ranges"))

    def _shares(self, step, value):
        (left, right), (bottom, top) = self.ranges().values()
        return (step - left) / (right - left), (top - value) / (top - bottom)

    def _pixels(self, selector, places):
        box = self.box(selector, scrolls=True)
        return [(round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"])) for x, y in places]

    def tooltip(self, step, value):
        self._pointer(self._pixels("#plot", [self._shares(step, value)]), presses=False)
        return self.texts("#tip")[0].splitlines()

    def painted(self, step, value):
        """The red, green, blue and opacity at a point of the chart."""
        box, (x, y) = self.box("#plot"), self._shares(step, value)
        return self.run(_COLOUR, round(x * box["width"]), round(y * box["height"]))


class Chromium(Browser):
    def __init__(self, page):
        self._page, self.back = page, page.go_back

    def _load(self, address, width):
        self._page.set_viewport_size({"width": width, "height": 720})
        self._page.goto(address)

    def run(self, function, *arguments):
        return self._page.evaluate(f"(all) => ({function})(...all)", list(arguments))

    def _pointer(self, points, presses):
        mouse = self._page.mouse
        mouse.move(*points[0])
        if presses:
            mouse.down()
            for point in points[1:]:
                mouse.move(*point, steps=3)
            mouse.up()


class Firefox(Browser):
    def __init__(self, driver):
        self._driver, self.back = driver, driver.back

    def _load(self, address, width):
        """Its window is never narrower than 500 pixels."""
        self._driver.set_window_size(width, 806)
        self._driver.get(address)

    def run(self, function, *arguments):
        return self._driver.execute_script(f"return ({function})(...arguments)", *arguments)

    def _pointer(self, points, presses):
        from selenium.webdriver.common.actions.action_builder import ActionBuilder

        actions = ActionBuilder(self._driver, duration=0)
        pointer = actions.pointer_action.move_to_location(*points[0])
        if presses:
            pointer.pointer_down()
            for point in points[1:]:
                pointer.move_to_location(*point)
            pointer.pointer_up()
        actions.perform()


@contextmanager
def started(name):
    if name == "chromium":
        with launched_chromium() as browser:
            yield Chromium(browser.new_context(offline=True).new_page())
        return
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        yield Firefox(driver)
