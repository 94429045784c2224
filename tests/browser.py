"""Use the explorer's page in Chromium, as a person would."""

import shutil
import time
from contextlib import contextmanager

# Bokeh draws on a canvas, so a place on a plot is found through its view.
FIND = """name => Bokeh.index.get_one(Bokeh.documents[0].get_model_by_name(name))"""


@contextmanager
def chromium(size=(1366, 680)):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=path)
        try:
            yield browser.new_page(viewport=dict(zip(("width", "height"), size, strict=True)))
        finally:
            browser.close()


class Tab:
    def __init__(self, page, url, patience=90):
        self.page, self.requests, self.errors, self.patience = page, [], [], patience
        page.set_default_timeout(1_000 * patience)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.goto(url)

    def value(self, name, field="value"):
        read = "([n, f]) => window.Bokeh?.documents[0]?.get_model_by_name(n)?.[f]"
        return self.page.evaluate(read, [name, field])

    def wait(self, name, words, field="text"):
        """Wait until a widget holds some words."""
        self.until(lambda: words in str(self.value(name, field)))

    def until(self, holds):
        deadline = time.monotonic() + self.patience
        while not holds():
            assert not self.errors
            assert time.monotonic() < deadline, self.value("status", "text")
            self.page.wait_for_timeout(20)

    def see(self, words):
        self.page.get_by_text(words).first.wait_for()

    def press(self, label):
        self.page.get_by_role("button", name=label, exact=True).first.click()

    def _input(self, name):
        return self.page.evaluate_handle(f"name => ({FIND})(name).input_el", name).as_element()

    def choose(self, name, option):
        self._input(name).select_option(option)

    def tick(self, name):
        self.page.evaluate_handle(f"name => ({FIND})(name).checkbox_el", name).as_element().click()

    def type(self, name, words):
        self._input(name).fill(words)
        self._input(name).press("Enter")

    def places(self, plot, shares):
        """Turn shares of a plot's width and height, from its lower left, into places in the window."""
        frame = f"""name => {{
            const view = ({FIND})(name), outer = view.el.getBoundingClientRect(), box = view.frame.bbox;
            return [outer.left + box.left, outer.top + box.bottom, box.width, box.height];
        }}"""
        left, bottom, width, height = self.page.evaluate(frame, plot)
        return [(left + x * width, bottom - y * height) for x, y in shares]

    def drag(self, plot, *shares):
        first, *others = self.places(plot, shares)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for place in others:
            self.page.mouse.move(*place, steps=6)
        self.page.mouse.up()

    def click_corners(self, plot, *shares):
        for place in self.places(plot, shares):
            self.page.mouse.click(*place)
            self.page.wait_for_timeout(350)  # Quicker clicks would be a double one.
        self.page.keyboard.press("Enter")

    def dots(self, plot, layer=0):
        """Give the columns of one of a plot's layers."""
        data = """([n, i]) => Object.fromEntries(Object.entries(
            Bokeh.documents[0].get_model_by_name(n).renderers[i].data_source.data
        ).map(([key, column]) => [key, Array.from(column)]))"""
        return self.page.evaluate(data, [plot, layer])

    def axis(self, plot):
        """Read the label of a plot's lower axis."""
        return self.page.evaluate(
            "n => Bokeh.documents[0].get_model_by_name(n).below[0].axis_label.text", plot
        )
