"""Use a page as a reader does, and read what it shows."""

import json

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.command import tracer


class Browser:
    def __init__(self, driver, folder):
        self.driver, self.folder, self.opened = driver, folder, []
        self.requests()  # forget the browser's own first tab

    def emulate(self, width=1400, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        theme = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", theme)

    def open(self, *arguments, suffix="html"):
        file = self.folder / f"{len(self.opened)}.{suffix}"
        outcome = tracer("trace", *arguments, "-o", file)
        assert file.exists(), outcome.err
        self.opened.append(file.as_uri())
        self.driver.get(file.as_uri())
        if suffix == "html":
            WebDriverWait(self.driver, 30, 0.02).until(lambda _: self.texts("#charts *, svg"))
        return file

    def requests(self):
        events = (json.loads(e["message"])["message"] for e in self.driver.get_log("performance"))
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        urls = (event["params"]["request"]["url"] for event in sent)
        return [url for url in urls if not url.startswith(("data:", "chrome:"))]

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        """The value of a JavaScript expression in `e`, for each element."""
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def type(self, name, value):
        self.find(f"[name={name}]").send_keys(Keys.CONTROL, "a", Keys.NULL, str(value))

    def tick(self, name):
        self.find(f"[name={name}]").send_keys(Keys.SPACE)

    def switch_to(self, mode):
        self.find(f"[name=mode][value={mode}]").send_keys(Keys.SPACE)

    def go_to_step(self, step):
        self.find("[name=step]").send_keys(Keys.HOME, *[Keys.RIGHT] * (step - 1))
