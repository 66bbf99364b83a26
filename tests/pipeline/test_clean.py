"""What `assay clean` makes of the outputs of tasks, searches and races."""

import shutil
from pathlib import Path

import pytest

from assay import layout
from assay.cli import main
from assay.config import Config
from assay.pipeline import STAGES, clean, history

from plans import due, make
from tiny import TEXT

SEARCH = {
    "models": {"m": "model"},
    "tasks": {"t": {"data": "t.csv", "prompt": "{text}", "answer": "label", "choices": ["a", "b"]}},
    "goal": {"best": "folder_mb", "require": {"kl_mean": 0.01}},
    "calibration": {"text": "calibration.txt", "samples": 4, "length": 32},
    "parity": {"text": "parity.txt", "tokens": 32, "length": 32},
    "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
    "answers": {"prompts": []},
}


@pytest.fixture(scope="module")
def searched(builds, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        shutil.copytree(builds.source, "model")
        Path("calibration.txt").write_text(TEXT, encoding="utf-8")
        Path("parity.txt").write_text(TEXT[::-1], encoding="utf-8")
        Path("t.csv").write_text("text,label\none,a\ntwo,b\n")
        config = Config(**SEARCH)
        for job in (report := STAGES[layout.REPORT](config, {})).checkpoints():
            make(config, job.pattern, **job.wildcards)
        make(config)
        history.keep(report.products)
    return folder


@pytest.fixture
def removed(searched, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(searched, tmp_path / "copy", symlinks=True))

    def files():
        return {str(path) for path in Path(layout.RESULTS).rglob("*") if path.is_file()}

    def by(**changes):
        before = files()
        clean.clean_results(Config(**SEARCH | changes), "c.yaml", is_dry_run=False)
        return before - files()

    return by


def test_all_that_a_search_has_used_stays(removed):
    assert removed() == set()
    assert not due(Config(**SEARCH))
    assert main(["compare", history.runs()[0].name, "."]) == 0


def test_a_search_that_has_not_ended_may_need_any_candidate(removed):
    shutil.rmtree("results/m/search")
    assert removed() == set()


def test_what_a_config_without_the_search_and_the_task_leaves(removed):
    gone = removed(tasks={}, variants={"v": {"runtime": "pytorch", "precision": "fp32"}})
    assert "results/m/search/round-1.json" in gone
    assert "results/m/tasks/t/_original.json" in gone
    assert not any(Path("results/m", name).exists() for name in ("search", "tasks", "variants"))
    assert all(Path(one).exists() for one in (layout.BEST, layout.TRIED, "results/_race/cpu.json"))
    assert len(history.runs()) == 1


def test_a_race_on_a_device_that_is_no_longer_used(removed):
    on_a_gpu = {"v": {"runtime": "pytorch", "precision": "fp32", "devices": "cuda"}}
    assert "results/_race/cpu.json" in removed(variants=on_a_gpu)
