"""Filtering, Back, zooming, a phone and paper."""

import base64
import re

import pytest
from selenium.webdriver import ActionChains

from sweeps import TORCH

pytestmark = pytest.mark.slow

VARIANTS = {
    "pytorch": TORCH | {"rate": 9.0, "size": 269.0, "first": 900.0},
    "onnx-int8": {"rate": 45.0, "size": 150.0, "kl": 0.01, "top1": 0.95, "first": 300.0},
    "onnx-int4": {"rate": lambda _, batch, sequence: 2000.0 * batch / sequence, "size": 90.0},
    "ov-int4": {"rate": 60.0, "size": 1200.0, "kl": 0.4, "runtime": "openvino", "top1": 0.6},
}
GRID = {"batch": (1, 4, 32), "sequence": (32, 512)}
# As the shipped config's: alike in name, and close together in speed and KL.
CROWD = {"pytorch": TORCH | {"rate": 12.0}} | {
    f"{runtime}-{recipe}": {"rate": 70.0 + 2 * n + 3 * m, "kl": 0.09 + 0.03 * n + 0.01 * m}
    for n, runtime in enumerate(("onnxruntime", "openvino", "onnx-own-kernels"))
    for m, recipe in enumerate(("int4-rtn-group-32", "int4-gptq-group-32", "int4-gptq-group-64"))
}


def kept(browser, *keys):
    return sorted(set(zip(*map(browser.column, keys), strict=True)))


def test_the_free_filter_reads_points_bounds_and_names(browser, sweep):
    browser.show(sweep(VARIANTS, model="smollm2-135m", **GRID))
    points = {
        "1 512": [("1", "512")],
        "512 1": [("1", "512")],
        "32 32": [("32", "32")],
        "4": [("4", "32"), ("4", "512")],
        "Batch 4, sequence 32": [("4", "32")],
        "batch>1 seq<=32": [("32", "32"), ("4", "32")],
        "onnx-int4 decode=62.5": [("1", "32")],
    }
    for typed, expected in points.items():
        browser.enter("#filter", typed)
        assert kept(browser, "batch", "sequence") == expected, typed
    variants = {
        "<100": ["onnx-int4"],
        "< 100 MB": ["onnx-int4"],
        "> 1 GB": ["ov-int4"],
        ">250ms": ["onnx-int8", "pytorch"],
        "SmolLM2-135M": list(VARIANTS),
        "smollm2 int8": ["onnx-int8"],
        "openvino": ["ov-int4"],
        "size > 1,000": ["ov-int4"],
        "1200": ["ov-int4"],
        "size 100..300": ["onnx-int8", "pytorch"],
        "first token >= 300": ["onnx-int8", "pytorch"],
        "first_token_ms>300": ["pytorch"],
        "int kl<0,1": ["onnx-int8"],
        "top1<80%": ["ov-int4"],
        "top1<80": ["ov-int4"],
        "top1_agreement<0.8": ["ov-int4"],
        "variant!=onnx": ["ov-int4", "pytorch"],
        "variant=onnx": [],
        "size<": list(VARIANTS),
    }
    for typed, expected in variants.items():
        browser.enter("#filter", typed)
        assert set(browser.column("variant")) == set(expected), typed
    readings = {
        "1 512": "Keeping: Batch = 1; Sequence = 512.",
        "<100": "Keeping: Size, MB < 100. To bound another column, name it",
        "speed>3": "No column is named speed. There are variant, batch, sequence,",
        "size<small": "Size, MB takes a number",
        "size<3ms": "Size, MB takes a number",
        "variant<3": "Variant holds text",
    }
    for typed, expected in readings.items():
        browser.enter("#filter", typed)
        assert browser.one("#reading").text.startswith(expected)


def test_each_column_has_a_filter(browser, sweep):
    browser.show(sweep(VARIANTS, **GRID))
    for key, typed in {"batch": "1, 4", "sequence": "512", "size_mb": ">90 <=269"}.items():
        browser.one(f"input[name={key}]").send_keys(typed)
    assert kept(browser, "batch", "sequence") == [("1", "512"), ("4", "512")]
    assert kept(browser, "variant") == [("onnx-int8",), ("pytorch",)]
    browser.one("input[name=variant]").send_keys("ONNX")
    assert browser.one("#showing").text == "Rows 1 to 2 of 2, filtered from 24"
    browser.enter("input[name=size_mb]", "80-100")
    assert kept(browser, "variant") == [("onnx-int4",)]
    browser.enter("input[name=size_mb]", "big")
    assert browser.one("input[name=size_mb]").get_attribute("aria-invalid") == "true"
    browser.one("#clear").click()
    assert len(browser.column("variant")) == 24


@pytest.mark.parametrize("way", ["a link within the page", "a page not cached"])
def test_after_back_the_controls_and_what_they_show_agree(browser, sweep, way, tmp_path):
    browser.show(sweep(VARIANTS, **GRID))
    browser.one("nav a[href='#trade-off']").click()
    browser.choose("#point", "batch 1, sequence 512")
    browser.one("#shown input").click()
    browser.one("#filter").send_keys("int8")
    browser.one("input[name=batch]").send_keys("4")
    for _ in range(2):
        browser.one("th[data-key=sequence] button").click()
    if way == "a page not cached":
        browser.execute_script("addEventListener('unload', () => {})")  # keeps it out of the cache
        (other := tmp_path / "other.html").write_text("<p>Elsewhere")
        browser.get(other.as_uri())
    browser.back()
    browser.wait_for_charts()
    assert browser.texts("#point :checked") == ["batch 1, sequence 512"]
    assert browser.plotted("frontier", "data[2].y") == pytest.approx([9, 45, 3.906, 60], abs=1e-3)
    assert len(browser.all("#shown :checked")) == len(browser.plotted("size", "data[0].x")) == 3
    assert browser.one("#filter").get_property("value") == "int8"
    assert (browser.column("batch"), browser.column("sequence")) == (["4"] * 2, ["512", "32"])


def test_zooming_out_shows_every_variant_of_the_point_now_chosen(browser, sweep):
    browser.show(sweep(VARIANTS, **GRID))
    browser.choose("#point", "batch 32, sequence 32")
    whole = browser.plotted("frontier", "layout.yaxis.range")
    assert whole[1] > 2000
    area = browser.one("#frontier .nsewdrag")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", area)
    ActionChains(browser).drag_and_drop_by_offset(area, 150, 90).pause(0.5).perform()
    assert browser.plotted("frontier", "layout.yaxis.range") != whole
    ActionChains(browser).double_click(area).pause(0.3).perform()
    assert browser.plotted("frontier", "layout.yaxis.range") == whole


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 1 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 1


def test_on_a_phone_every_marker_has_its_own_label(browser, sweep):
    browser.show(sweep(CROWD), width=390)
    key = browser.texts("#charts .numbers b")
    labels = browser.plotted("frontier", "layout.annotations")
    named = {key[int(one["text"]) - 1]: one["y"] for one in labels}
    assert named == {name: own["rate"] for name, own in CROWD.items()}
    boxes = browser.boxes("#frontier .annotation-text")
    assert not any(overlap(a, b) for n, a in enumerate(boxes) for b in boxes[:n])
    assert sorted(browser.texts("#size .ytick")) == sorted(CROWD)


def test_on_a_phone_the_table_keeps_batch_and_sequence_in_view(browser, sweep):
    browser.show(sweep(CROWD, batch=(1, 128), sequence=(32, 32768)), width=390)
    browser.execute_script("document.querySelector('#table .scroll').scrollLeft = 1e4")
    for row in ("#table thead tr:first-child", "#rows tr:last-child"):
        variant, batch, sequence, *_, last = browser.boxes(f"{row} > *")
        edges = [
            box[side] for box in (variant, batch, sequence, last) for side in ("left", "right")
        ]
        assert edges == sorted(edges)
        assert edges[0] >= 0
        assert edges[-1] <= 391
    assert browser.texts("#table th")[:3] == ["Variant", "Batch", "Sequence"]
    assert browser.overflow() == 0


def test_paper_gets_every_row_and_every_variant(browser, sweep):
    paper = 718  # A4 within its margins, if the reader turns it upright
    variants = CROWD | {f"v{n}": {"rate": 20.0 + n} for n in range(4)}
    browser.show(sweep(variants | {"far": {"hardware": "CPU B"}}, batch=(1, 2, 4, 8)))
    browser.execute_script("dispatchEvent(new Event('beforeprint'))")
    size = {"width": paper, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    assert len(browser.boxes("#rows tr")) == 60
    assert sorted(browser.texts("#printed [data-part=size] .ytick")) == sorted([*variants, "far"])
    assert browser.all("details:not([open])") == []
    marks = browser.boxes("#printed .point, #printed .annotation-text, td, th")
    assert len(browser.boxes("#printed [data-part=frontier] .annotation-text")) == 15
    assert all(box["left"] >= 0 and box["right"] <= paper for box in marks)


def test_printing_leaves_the_page_as_it_was(browser, sweep):
    browser.show(sweep(CROWD, **GRID))
    browser.one("#next").click()
    browser.execute_script(
        "addEventListener('beforeprint', () => window.printed ="
        " ['#rows tr', '#printed .bars .point'].map(s => document.querySelectorAll(s).length))"
    )
    pdf = browser.execute_cdp_cmd("Page.printToPDF", {"preferCSSPageSize": True})["data"]
    assert len(re.findall(rb"/Type /Page\b", base64.b64decode(pdf))) > 3
    assert browser.execute_script("return window.printed") == [60, 20]
    assert browser.one("#showing").text == "Rows 51 to 60 of 60"
    assert browser.all("#printed *") == []
