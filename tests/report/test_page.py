import re
import subprocess
import sys
from html import escape
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

from assay.report.decision import decide
from assay.report.grid import subjects
from assay.report.page import write_page
from assay.report.terminal import short_version

from sweeps import TORCH

VARIANTS = {
    "torch": TORCH | {"rate": 9.0, "size": 400.0, "text": "It is Paris."},
    "quick": {"rate": lambda _, batch, sequence: 100.0 * batch, "text": "It is Lyon.", "gpu": 77.0},
    "small": {"rate": 80.0, "size": 70.0, "kl": 0.4, "runtime": "openvino"},
    "lossy": {"rate": lambda _, batch, sequence: 20.0 if batch == 1 else None, "kl": 2.0},
}
HOSTILE = "=cmd()</script><img src=x onerror=window.ran=1><b>&amp;%{x}"


@pytest.fixture
def config(sweep):
    return sweep(VARIANTS, batch=(1, 4), sequence=(8, 64), prompts=["The capital?"])


@pytest.mark.slow
def test_the_page_opens_with_the_answer_and_draws_offline(browser, config):
    browser.show(config)
    assert browser.texts(".verdict h2") == ["torch"]
    assert browser.one(".verdict").rect["y"] < 200
    assert browser.requests() == [browser.current_url]
    assert all(chart.find_elements(By.CSS_SELECTOR, ".point") for chart in browser.all(".chart"))
    assert browser.plotted("frontier", "data[0].x") == [0.2, 1e-8]
    assert browser.plotted("frontier", "layout.xaxis.type") == "log"
    assert browser.plotted("memory", "data[1].x.filter(Boolean)") == [77]
    assert browser.plotted("decode-batch", "data[1].y") == [100, 400]
    assert browser.plotted("decode-batch", "data[1].error_y.array") == [1, 4]
    assert browser.texts(".reply mark")[0] == "Lyon."
    assert browser.texts(".problems .reason")[0] == "kl_mean 2 is over its limit of 0.6"

    Select(browser.one("#point")).select_by_visible_text("batch 4, sequence 8")
    browser.wait_for_charts()
    assert browser.plotted("frontier", "data[0].y") == [400, 9]
    browser.one("#shown input").click()
    browser.wait_for_charts()
    assert browser.plotted("size", "data[0].x") == [70, 100, 100]


@pytest.mark.slow
def test_the_table_sorts_by_number_from_the_keyboard_and_filters(browser, config):
    browser.show(config)
    header = "th[data-key=decode_tokens_per_s]"
    for direction, first in (("ascending", "9.00"), ("descending", "400")):
        browser.one(f"{header} button").send_keys(Keys.ENTER)
        cells = browser.column("decode_tokens_per_s")
        assert browser.one(header).get_attribute("aria-sort") == direction
        assert (cells[0], cells[-2:]) == (first, ["", ""])
        rates = [float(cell) for cell in cells[:-2]]
        assert rates == sorted(rates, reverse=direction == "descending")
    browser.one("#filter").send_keys("OVER_limit")
    assert browser.column("variant") == ["lossy"] * 4


@pytest.mark.slow
def test_text_stays_text_and_fits_a_phone(browser, sweep):
    name, long = "<b>&lt;</script>", HOSTILE + "w" * 300
    variants = {name: {"hardware": long, "text": long + "\ud800"}, HOSTILE: {"hardware": long}}
    config = sweep(variants | {"failed": {}}, prompts=[long], model=HOSTILE)
    failed = subjects(config)[-1]
    browser.show(config, {failed.benchmark(1, 8): long, failed.answers: long}, width=390)
    assert browser.overflow() == 0
    assert browser.texts("#folder") == [f"results/{HOSTILE}/variants/{name}"]
    assert browser.column("variant") == [name, HOSTILE, "failed"]
    assert browser.texts("summary b") == [long]
    assert browser.texts(".reply .text")[0] == long + "?"
    assert browser.texts(".reason") == [f"No answer: {long}", long]
    assert name in browser.texts("#size .ytick")
    assert name in browser.texts("#frontier .annotation-text, #charts .numbers b")
    for chart, trace in (("frontier", 2), ("size", 0), ("decode-batch", 1)):
        point = {"curveNumber": trace, "pointNumber": 0 if chart == "decode-batch" else 1}
        browser.execute_script("Plotly.Fx.hover(arguments[0], [arguments[1]])", chart, point)
        assert browser.texts(f"#{chart} .hovertext")[0].startswith(HOSTILE)
    assert browser.all("img") == []
    assert browser.execute_script("return window.ran") is None
    assert browser.requests() == [browser.current_url]


@pytest.mark.slow
def test_the_browser_refuses_a_script_that_is_not_ours(browser, sweep):
    browser.show(sweep({"only": {}}))
    assert len(browser.all("#frontier .point")) == 2  # the one row, and its ring
    assert browser.all("#replies") == []
    browser.execute_script(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )
    assert browser.execute_script("return window.ran") is None
    assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


@pytest.mark.slow
def test_no_chart_mixes_hardware(browser, sweep):
    browser.show(sweep({"here": {}, "there": {"hardware": "CPU B", "rate": 500.0}}))
    assert len(browser.all("#answer .warning")) == 2
    assert browser.column("hardware_number") == ["1", "2"]
    assert browser.texts("#table .warning li") == ["CPU A", "CPU B"]
    assert browser.plotted("frontier", "data[2].y") == [50]
    Select(browser.one("#contest")).select_by_visible_text("m on cpu: CPU B")
    browser.wait_for_charts()
    assert browser.plotted("frontier", "data[2].y") == [500]


@pytest.mark.parametrize("stages", [["parity"], ["manifest", "parity", "answers", "benchmark"]])
@pytest.mark.slow
def test_when_every_row_failed(browser, sweep, stages):
    config = sweep({"a": {}}, prompts=["Why?"])
    (subject,) = subjects(config)
    paths = [subject.benchmark(1, 8) if s == "benchmark" else getattr(subject, s) for s in stages]
    browser.show(config, dict.fromkeys(paths, "it broke"))
    assert "No variant meets the goal." in browser.one("#answer").text
    assert not any(chart.is_displayed() for chart in browser.all("#frontier"))
    assert browser.texts(".problems .reason") == ["it broke"]


@pytest.mark.slow
def test_a_failure_to_answer_is_among_the_failures(browser, sweep):
    config = sweep({"a": {}}, prompts=["Why?"])
    failures = {subjects(config)[0].answers: "it broke"}
    browser.show(config, failures)
    assert browser.texts(".problems .reason") == ["it broke"]
    assert "1 variant failed to answer" in short_version(config, decide(config, failures), failures)


@pytest.mark.slow
def test_many_rows_are_paged_and_all_there_without_scripts(browser, sweep):
    variants = {f"v{n}": {"rate": 10.0 + n, "kl": 0.01 * (n + 1)} for n in range(40)}
    config = sweep(variants | {"lossy": {"kl": 2.0}}, batch=(1, 2, 4))
    browser.show(config, width=390)
    assert (len(browser.all("#table tbody tr")), browser.overflow()) == (50, 0)
    assert browser.plotted("decode-batch", "data.length") == 10
    browser.one("#next").click()
    assert browser.one("#showing").text == "Rows 51 to 100 of 123"

    browser.show(config, scripts=False)
    assert browser.all("#table tbody tr")[122].is_displayed()
    assert browser.one(".verdict h2").text == "v9"
    assert browser.one(".problems .reason").text == "kl_mean 2 is over its limit of 0.6"
    assert not browser.one("#frontier").is_displayed()


def test_the_page_has_the_answer_and_keeps_text_as_text(sweep):
    config = sweep(VARIANTS | {"odd": {"text": HOSTILE + "\ud800"}}, prompts=["The capital?"])
    write_page(config, page := Path("report.html"), {subjects(config)[3].answers: "it \udcff"})
    text = page.read_text(encoding="utf-8")
    assert re.findall("<h2>(.*)</h2>", text)[0] == "torch"
    assert "It is <mark>Lyon.</mark>" in text
    assert "No answer: it ?" in text
    assert f"{escape(HOSTILE)}?" in text
    assert HOSTILE not in text


def test_planning_and_counting_rows_load_no_library():
    code = (
        "import sys, assay.report.page, assay.report.tables, assay.report.terminal\n"
        "print({'plotly', 'jinja2', 'numpy', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
