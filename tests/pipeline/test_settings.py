"""Settings, prompts, other tools' models and profiles, through the real Snakefile."""

import shutil

import pytest

import foreign
from project import Project
from tiny import TEXT

RANKED = {"race": 1, "summary": 1, "report": 1}


def config_for(builds, folder, variants):
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return {
        "models": {"tiny": str(builds.root / "model")},
        "variants": variants,
        "parity": {"text": "text.txt", "tokens": 64, "length": 32},
        "benchmark": {"batch": 2, "sequence": 8, "new_tokens": 3, "runs": 1, "prompt": "Chinese"},
    }


@pytest.fixture(scope="module")
def first(builds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "their model").mkdir()
    foreign.growing(builds, folder / "their model")
    swept = {"cache_precision": ["fp32", "int8"], "pinning": [True, False], "threads": 1}
    variants = {
        "ov": {"runtime": "openvino", "precision": "fp32", "settings": swept},
        "theirs": {
            "runtime": "onnxruntime",
            "precision": "fp32",
            "path": "their model",
            "settings": {"options": {"enable_mem_pattern": False}},
        },
    }
    project = Project(folder, config_for(builds, folder, variants))
    return project, project.run()


@pytest.fixture
def project(first, tmp_path):
    return first[0].copy(tmp_path / "copy")


@pytest.mark.slow
def test_each_combination_is_a_row_and_parity_runs_where_the_numbers_change(first):
    project, outcome = first
    assert (outcome.code, outcome.started["benchmark"], outcome.started["parity"]) == (0, 5, 3)
    for table in ("report", "summary"):
        *swept, theirs = project.rows(table)
        assert swept[1]["settings"] == "threads-1+cache_precision-fp32+pinning-false"
        assert {"cache_precision=fp32", "pinning=false"} < set(swept[1]["runtime_settings"].split())
        assert [row["threads"] for row in swept] == ["1"] * 4
        assert [float(row["kl_mean"]) < 1e-8 for row in swept] == [True, True, False, False]
        assert (theirs["exporter"], theirs["status"]) == ("ready-made", "ok")
        assert "enable_mem_pattern=false" in theirs["runtime_settings"]
    assert {row["prompt"] for row in project.rows()} == {"chinese"}


@pytest.mark.slow
def test_a_changed_ready_made_file_is_taken_in_and_judged_again(project):
    weights = project.folder / "their model/weights.bin"
    weights.write_bytes(bytes(4096 * 8) + weights.read_bytes()[4096 * 8 :])
    outcome = project.run()
    assert outcome.started == {"variant_fp32": 1, "parity": 1, "card": 1, "benchmark": 1} | RANKED
    assert (outcome.code, project.statuses()[-1]) == (1, ("theirs", "over_limit"))


@pytest.mark.slow
def test_another_prompt_reruns_the_timing_only(project):
    del project.config["variants"]["ov"]
    (project.folder / "their model/notes.md").write_text("This reruns nothing.")
    project.config["benchmark"]["prompt"] = "text.txt"
    assert project.run().started == {"prompts": 1, "benchmark": 1} | RANKED
    assert project.rows()[0]["prompt"] == "text.txt"


@pytest.mark.slow
def test_a_profile_is_a_target_of_its_own(project):
    settings = project.rows()[0]["settings"]
    target = f"results/tiny/profile/ov/cpu/{settings}/b1-s20"
    outcome = project.run(target)
    assert (outcome.code, outcome.started) == (0, {"profile": 1})
    files = {path.name for path in (project.folder / target).glob("[!.]*")}
    assert files == {"operators.csv", "memory.csv", "trace.json", "manifest.json"}
    outcome = project.run(target.replace(settings, "default"))
    assert (outcome.code, outcome.started) == (1, {})
    assert "ov has no settings default. Use one of: threads-1+cache_precision" in outcome.text


@pytest.mark.network
@pytest.mark.skipif(not shutil.which("conda"), reason="conda is not on PATH")
def test_optimum_exports_in_its_own_environments(builds_of, tmp_path):
    variants = {
        f"{runtime}-{precision}": {
            "runtime": runtime,
            "precision": precision,
            "exporter": "optimum",
        }
        for runtime in ("onnxruntime", "openvino")
        for precision in ("fp32", "fp16")
    }
    project = Project(tmp_path, config_for(builds_of("biased"), tmp_path, variants))
    assert project.run("results/report.csv", "--sdm", "conda").code == 0
    assert project.statuses() == [(name, "ok") for name in variants]
    sizes = [float(row["size_mb"]) for row in project.rows()]
    assert sizes[1] < 0.7 * sizes[0]
    assert sizes[3] < 0.7 * sizes[2]
    assert project.run().started == {}  # and what is built needs no flag
