"""The tables that each run leaves in results/history."""

from pathlib import Path

import pytest

from assay import layout
from assay.config import Config
from assay.pipeline import history
from assay.pipeline.clean import clean_results

SUMMARY, REPORT, BEST, PAGE = map(Path, (layout.SUMMARY, layout.REPORT, layout.BEST, layout.PAGE))
ALL = [SUMMARY, REPORT, PAGE]


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SUMMARY.parent.mkdir()
    for path in (*ALL, BEST):
        path.write_text("0")


def kept():
    return [{path.name: path.read_text() for path in run.iterdir()} for run in history.runs()]


def test_each_run_that_changed_a_table_is_kept_in_order():
    for text in map(str, [*range(12), 11, 0]):  # within a second or two
        REPORT.write_text(text)
        history.keep(ALL)
    rest = {"summary.csv": "0", "best.json": "0"}
    assert kept() == [rest | {"report.csv": str(n)} for n in [*range(12), 0]]
    assert len(list(Path(layout.HISTORY).iterdir())) == 13


def test_a_table_that_the_run_did_not_ask_for_is_not_taken_for_its_own():
    history.keep([])
    assert kept() == []
    history.keep(ALL)
    history.keep([SUMMARY])
    SUMMARY.write_text("1")
    history.keep([SUMMARY])
    assert kept()[1:] == [{"summary.csv": "1"}]


def test_clean_keeps_it():
    history.keep(ALL)
    before = kept()
    config = Config(
        models={"m": "a/b"}, variants={"v": {"runtime": "pytorch", "precision": "fp32"}}
    )
    clean_results(config, "c.yaml", is_dry_run=False)
    assert kept() == before != []
