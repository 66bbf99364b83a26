import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from assay.report.page import write_page

from sweeps import write_sweep

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


class Browser(webdriver.Chrome):
    def show(self, config, failures=None, width=1280, scripts=True):
        page = Path("report.html").resolve()
        write_page(config, page, failures or {})
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
        self.get("about:blank")  # or the page would reload, with the choices made on it
        self.get_log("performance")
        self.get(page.as_uri())
        if scripts and self.all(".chart"):
            self.wait_for_charts()

    def wait_for_charts(self):
        def is_drawn(_):
            assert self.errors() == []
            return self.all("body[data-drawn]")

        WebDriverWait(self, 60, 0.05).until(is_drawn)

    def errors(self):
        return [entry["message"] for entry in self.get_log("browser") if entry["level"] == "SEVERE"]

    def all(self, selector):
        return self.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.execute_script(script, selector)

    def column(self, key):
        keys = [header.get_attribute("data-key") for header in self.all("#table th")]
        return self.texts(f"#rows td:nth-child({keys.index(key) + 1})")

    def plotted(self, chart, expression):
        return self.execute_script(f"return document.getElementById('{chart}').{expression}")

    def requests(self):
        events = [json.loads(entry["message"])["message"] for entry in self.get_log("performance")]
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        return [p["request"]["url"] for p in sent if p["documentURL"] == self.current_url]

    def boxes(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(e => e.checkVisibility()).map(e => e.getBoundingClientRect().toJSON())"
        )
        return self.execute_script(script, selector)

    def choose(self, selector, text):
        Select(self.one(selector)).select_by_visible_text(text)
        self.wait_for_charts()

    def enter(self, selector, text):
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.execute_script(script, self.one(selector), text)

    def overflow(self):
        script = "const page = document.documentElement; return page.scrollWidth - page.clientWidth"
        return self.execute_script(script)


@pytest.fixture(scope="module")
def chromium():
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS, *(["--no-sandbox"] if is_root else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.errors() == []


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_sweep
