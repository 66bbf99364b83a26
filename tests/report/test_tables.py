import csv
import re
from pathlib import Path

import pytest

from assay.artifact import write_csv
from assay.config import Limits
from assay.config.goal import COLUMNS
from assay.records import FailedRecord, ParityFigures, TimingFigures
from assay.report.grid import subjects
from assay.report.rows import breaches, report_rows, summary_rows
from assay.report.tables import columns, write_report, write_summary

from sweeps import TORCH, quality
from tiny import ROOT

SUMMARY = """model variant runtime precision exporter method group_size device settings
status reason size_mb folder_mb bits_per_weight
kl_mean kl_p99 top1_agreement perplexity_ratio max_logit_diff
kl_cached kl_ragged path_kl parity_model parity_text parity_tokens compute runtime_settings threads
hardware versions source revision tokenizer"""
PER_POINT = """batch sequence new_tokens prompt status reason decode_tokens_per_s
decode_p90_tokens_per_s decode_spread decode_speedup first_token_ms first_token_p90_ms
first_token_spread first_token_speedup prompt_tokens_per_s answer_ms load_ms read_ms compile_ms
peak_memory_mb gpu_memory_mb cpu_percent python_percent runs timing"""


@pytest.fixture
def report(sweep):
    """The row of a variant that is timed beside a baseline."""

    def last_row(parity_failure=None, baseline=TORCH, **facts):
        fast = {"rate": 45.0, "first": 2.0} | facts
        config = sweep({"torch": baseline | {"rate": 10.0, "first": 9.0}, "fast": fast})
        failures = {subjects(config)[1].parity: parity_failure} if parity_failure else {}
        write_report(config, Path("report.csv"), failures)
        return list(csv.DictReader(Path("report.csv").read_text().splitlines()))[-1]

    return last_row


def test_the_columns_keep_their_names_and_order(report, sweep):
    assert list(report()) == SUMMARY.replace("status reason", PER_POINT).split()
    write_summary(sweep({"a": {}}), Path("summary.csv"), {})
    assert Path("summary.csv").read_text().splitlines()[0].split(",") == SUMMARY.split()


def test_derived_columns(report):
    row = report()
    assert (row["status"], row["size_mb"], row["bits_per_weight"]) == ("ok", "100", "4")
    assert (row["decode_speedup"], row["first_token_speedup"]) == ("4.5", "4.5")


@pytest.mark.parametrize("change", [{"hardware": "CPU B"}, {"threads": 1}, {"baseline": {}}])
def test_no_speedup_without_a_baseline_on_the_same_hardware_and_threads(report, change):
    assert report(**change)["decode_speedup"] == ""


def test_a_row_over_its_limit_keeps_its_figures(report):
    row = report(kl=1.75)
    assert (row["status"], row["reason"]) == ("over_limit", "kl_mean 1.75 is over its limit of 0.6")
    assert (row["kl_mean"], row["decode_tokens_per_s"]) == ("1.75", "45")


def test_a_failed_job_hides_its_old_figures_and_no_others(report):
    row = report("it broke")
    assert (row["status"], row["reason"], row["kl_mean"]) == ("error", "it broke", "")
    assert row["decode_tokens_per_s"] == "45"


def test_a_skipped_point_does_not_hide_a_breach(report):
    assert report(rate=None)["status"] == "skipped"
    row = report(rate=None, kl=1.75)
    assert (row["status"], row["decode_speedup"]) == ("over_limit", "")
    assert row["reason"].endswith("; past the context")


def test_a_failed_or_damaged_timing_fails_its_row_of_the_report_alone(sweep):
    lossy = {"kl": 2.0, "settings": {"threads": 1}}
    config = sweep({"lossy": lossy, "skipped": {"rate": None}, "failed": {}, "damaged": {}})
    *_, failed, damaged = subjects(config)
    FailedRecord(error="it broke").write(failed.benchmark(1, 8))
    damaged.benchmark(1, 8).write_text('{"format_version": 1}')
    assert [row.status for row in summary_rows(config, {})] == ["over_limit", "ok", "ok", "ok"]
    rows = report_rows(config, {})
    assert [row.status for row in rows] == ["over_limit", "skipped", "error", "error"]
    assert rows[0].reason == "kl_mean 2 is over its limit of 0.6"
    assert rows[2].reason == "it broke"
    assert "b1-s8.json is missing or damaged" in rows[3].reason


def test_text_is_never_a_formula(report):
    assert report()["parity_text"] == "'=1+1.txt"
    assert report('@SUM(1,"2")')["reason"] == '\'@SUM(1,"2")'


def test_agreement_is_a_floor_and_nan_passes_nothing():
    assert breaches(quality(top1_agreement=0.95), Limits(top1_agreement=0.9)) == []
    assert breaches(quality(top1_agreement=0.85), Limits(top1_agreement=0.9))
    assert breaches(quality(kl_mean=float("nan")), Limits(kl_mean=1))


def test_every_column_is_documented():
    named = re.findall(r"`(\w+)`", (ROOT / "docs/report.md").read_text())
    assert set(columns(with_grid=True)) <= set(named)


@pytest.mark.parametrize("text", ["\tx", "\rx", "\n=1", " +1", "-1", "\uff1d1", "a\r=1", "a\n=1"])
def test_no_cell_starts_a_formula_or_breaks_its_row(tmp_path, text):
    write_csv([{"text": text, "number": -1.5}], ("text", "number"), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows == [["text", "number"], [text if text[0] == "a" else f"'{text}", "-1.5"]]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [({}, "steady"), ({"spread": 1.07}, "noisy"), ({"disturbed": True}, "disturbed")],
)
def test_a_timing_says_how_far_it_can_be_trusted(report, facts, expected):
    assert report(**facts)["timing"] == expected


def test_a_goal_can_name_every_measured_column():
    figures = {*TimingFigures.model_fields, *ParityFigures.model_fields}
    assert figures <= COLUMNS.keys() <= set(columns(with_grid=True))


def test_gpu_memory_is_empty_unless_it_was_measured(report):
    assert (report()["gpu_memory_mb"], report(gpu=512.0)["gpu_memory_mb"]) == ("", "512")
