import csv
import re

import pytest

from assay.artifact import write_csv, write_record
from assay.config import Config, Limits
from assay.report.grid import subjects
from assay.report.rows import breaches
from assay.report.tables import REPORT_COLUMNS, write_report

from tiny import ROOT

CONFIG = Config(
    models={"m": "a/b"},
    variants={
        "torch": {"runtime": "pytorch", "precision": "fp32"},
        "fast": {"runtime": "openvino", "precision": "int4"},
    },
    benchmark={"batch": 1, "sequence": 8},
)
TORCH, FAST = subjects(CONFIG)
CONDITIONS = {
    "runtime_settings": {"compute": "fp32"},
    "threads": 2,
    "hardware": "a CPU",
    "versions": {"x": "1"},
}


def write_parity(subject, kl=0.0):
    figures = {"kl_mean": kl, "max_logit_diff": 0.0, "path_kl": 0.0, "top1_agreement": 0.9}
    text = {"text": "=1+1.txt", "samples": 2, "length": 16}
    write_record(subject.parity, CONDITIONS | {"figures": figures, "text": text})


def write_timing(subject, rate, **changes):
    figures = {"decode_tokens_per_s": rate, "first_token_ms": 100 / rate}
    write_record(
        subject.benchmark(1, 8), CONDITIONS | {"figures": figures, "samples": [1]} | changes
    )


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for subject, rate in ((TORCH, 10.0), (FAST, 45.0)):
        manifest = {
            "revision": None,
            "settings": {},
            "size_bytes": 2_000_000,
            "parameters": 4_000_000,
        }
        write_record(subject.manifest, manifest)
        write_parity(subject)
        write_timing(subject, rate)

    def last_row(failures=None):
        write_report(CONFIG, tmp_path / "report.csv", failures)
        return list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))[-1]

    return last_row


def test_derived_columns(report):
    row = report()
    assert (row["status"], row["size_mb"], row["bits_per_weight"]) == ("ok", "2", "4")
    assert (row["decode_speedup"], row["first_token_speedup"]) == ("4.5", "4.5")


@pytest.mark.parametrize("change", [{"hardware": "another CPU"}, {"threads": 1}])
def test_no_speedup_across_hardware_or_threads(report, change):
    write_timing(FAST, 45.0, **change)
    assert report()["decode_speedup"] == ""


def test_a_row_over_its_limit_keeps_its_figures(report):
    write_parity(FAST, kl=1.75)
    row = report()
    assert (row["status"], row["reason"]) == ("over_limit", "kl_mean 1.75 is over its limit of 0.6")
    assert (row["kl_mean"], row["decode_tokens_per_s"]) == ("1.75", "45")


def test_a_failed_job_hides_its_old_figures_and_no_others(report):
    row = report({FAST.parity: "it broke"})
    assert (row["status"], row["reason"], row["kl_mean"]) == ("error", "it broke", "")
    assert row["decode_tokens_per_s"] == "45"


def test_a_skipped_point_does_not_hide_a_breach(report):
    write_record(FAST.benchmark(1, 8), {"skipped": "too long"})
    assert report()["status"] == "skipped"
    write_parity(FAST, kl=1.75)
    assert report()["status"] == "over_limit"
    assert report()["reason"].endswith("; too long")


def test_text_is_never_a_formula(report):
    assert report()["parity_text"] == "'=1+1.txt"
    assert report({FAST.parity: '@SUM(1,"2")'})["reason"] == '\'@SUM(1,"2")'


def test_agreement_is_a_floor_and_nan_passes_nothing():
    assert breaches({"top1_agreement": 0.95}, Limits(top1_agreement=0.9)) == []
    assert breaches({"top1_agreement": 0.85}, Limits(top1_agreement=0.9))
    assert breaches({"kl_mean": float("nan")}, Limits(kl_mean=1))


def test_every_column_is_documented():
    named = re.findall(r"`(\w+)`", (ROOT / "docs/report.md").read_text())
    assert set(REPORT_COLUMNS) <= set(named)


@pytest.mark.parametrize("text", ["\tx", "\rx", "\n=1", " +1", "-1", "\uff1d1", "a\r=1", "a\n=1"])
def test_no_cell_starts_a_formula_or_breaks_its_row(tmp_path, text):
    write_csv([{"text": text, "number": -1.5}], ("text", "number"), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows == [["text", "number"], [text if text[0] == "a" else f"'{text}", "-1.5"]]


def test_gpu_memory_is_empty_unless_it_was_measured(report):
    assert report()["gpu_memory_mb"] == ""
    figures = {"decode_tokens_per_s": 1.0, "first_token_ms": 1.0, "gpu_memory_mb": 512.0}
    write_timing(FAST, 1.0, figures=figures)
    assert report()["gpu_memory_mb"] == "512"
