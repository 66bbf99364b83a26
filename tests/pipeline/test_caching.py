"""A whole run on a tiny model, and what each kind of change runs again."""

import re
import shutil

import pytest

from assay.report.tables import columns

from cards import holds_a_path
from project import Project

RANKED = {"race": 1, "summary": 1, "report": 1}


@pytest.fixture(scope="module")
def first(builds, tmp_path_factory):
    config = {
        "models": {"tiny": str(builds.root / "model")},
        "variants": {
            "torch": {"runtime": "pytorch", "precision": "fp32"},
            "onnx": {"runtime": "onnxruntime", "precision": "fp16"},
            "onnx-gptq": {"runtime": "onnxruntime", "precision": "int4", "method": "gptq"},
            "ov-gptq": {"runtime": "openvino", "precision": "int4", "method": "gptq"},
        },
        "calibration": {"samples": 8, "length": 64},
        "parity": {"tokens": 128, "length": 64},
        "benchmark": {"batch": [2], "sequence": [8], "new_tokens": 3, "runs": 2},
        "answers": {"prompts": ["<b>Hi</b>"], "new_tokens": 4},
    }
    project = Project(tmp_path_factory.mktemp("a project {x} é"), config)
    return project, project.run()


@pytest.fixture
def project(first, tmp_path):
    return first[0].copy(tmp_path / "copy")


def test_the_first_run_fills_every_column(first):
    project, outcome = first
    assert outcome.code == 0
    assert project.statuses() == project.statuses("summary")
    assert project.statuses() == [(name, "ok") for name in project.config["variants"]]
    empty = {name for name in columns(with_grid=True) if not project.rows()[-1][name]}
    assert empty == {"reason", "revision", "gpu_memory_mb"}  # a folder has no revision
    assert project.rows()[0]["decode_speedup"] == "1"


def test_the_run_ends_with_the_page_and_its_short_version(first):
    project, outcome = first
    page = project.read("report.html")
    assert "&lt;b&gt;Hi&lt;/b&gt;" in page
    assert "<b>Hi</b>" not in page
    assert re.search(r"(winner is|Take) (torch|onnx|ov-gptq)", outcome.text.rpartition("(100%)")[2])


def test_each_card_states_the_measured_quality(first):
    for row in first[0].rows("summary"):
        card = first[0].read(f"tiny/variants/{row['variant']}/README.md")
        assert f"| cpu | default | {float(row['kl_mean']):.3g} |" in card
        assert card == first[0].read(f"tiny/cards/{row['variant']}.md")


def test_no_shared_file_holds_a_local_path(first, builds):
    """The logs are not for sharing."""
    results = first[0].folder / "results"
    files = [p for p in results.rglob("*") if p.is_file() and not p.is_symlink()]
    files = [p for p in files if "logs" not in p.parts]
    assert [path for path in files if holds_a_path(path, builds.root.parent)] == []
    assert {row["source"] for row in first[0].rows()} == {"model"}


def test_each_tokenizer_is_checked_once(first):
    project, outcome = first
    assert (outcome.started["tokenizer"], outcome.started["openvino_tokenizer"]) == (1, 1)
    assert [row["tokenizer"] for row in project.rows()] == ["", "checked", "checked", "checked"]


def test_a_variant_that_is_made_again_gets_its_card_again(project):
    assert project.run("results/tiny/variants/onnx", "--force").started == {"variant_fp16": 1}
    assert "Not measured yet" in project.read("tiny/variants/onnx/README.md")
    assert project.run("results/summary.csv").started["card"] == 1
    assert "Not measured yet" not in project.read("tiny/variants/onnx/README.md")


def test_both_runtimes_share_one_gptq_job(first):
    assert first[1].started["quantize"] == 2  # the other is the int8 build that writes the texts


def test_nothing_runs_beside_a_timed_job(first):
    running, timed = [], 0
    events = re.findall(
        r"^localrule (\w+):|^Finished jobid: \d+ \(Rule: (\w+)", first[1].text, re.M
    )
    for started, finished in events:
        if finished:
            running.remove(finished)
        else:
            running.append(started)
            timed += started == "benchmark"
            assert "benchmark" not in running or len(running) == 1
    assert timed == 4


def test_a_long_job_names_its_log_and_shows_progress_there(first):
    log = "results/logs/tiny/quantize/gptq-int4.log"
    assert f"log: {log}" in first[1].text
    assert "gptq layers: 2/2" in (first[0].folder / log).read_text()


def test_a_second_run_does_nothing(project):
    project.config["variants"]["onnx-gptq"]["symmetric"] = None
    outcome = project.run()
    assert (outcome.code, outcome.started) == (0, {})


def test_a_new_grid_point_runs_alone(project):
    before = project.rows()
    project.config["benchmark"]["sequence"].append(500)
    outcome = project.run()
    assert (outcome.code, outcome.started) == (0, {"benchmark": 4, "report": 1})
    assert project.rows()[0::2] == before
    assert {row["status"] for row in project.rows()[1::2]} == {"skipped"}


def test_a_changed_variant_runs_alone(project):
    shutil.rmtree(project.folder / ".snakemake")  # as if only results/ had been copied
    project.config["variants"]["onnx"]["precision"] = "int8"
    outcome = project.run()
    jobs = ("variant_int8", "parity", "card", "answers", "benchmark")
    assert outcome.started == dict.fromkeys(jobs, 1) | RANKED
    assert (outcome.code, project.rows()[1]["compute"]) == (0, "int8")


def test_a_removed_variant_loses_its_rows(project):
    del project.config["variants"]["torch"]
    assert project.run().started == RANKED
    assert [row["decode_speedup"] for row in project.rows()] == [""] * 3


def test_a_breach_fails_every_run_until_the_limit_moves(project):
    project.config["variants"]["onnx-gptq"]["limits"] = {"kl_mean": 1e-9}
    for started in (RANKED | {"card": 1}, {}):
        outcome = project.run()
        assert (outcome.code, outcome.started) == (1, started)
        assert "Not met" in project.read("tiny/variants/onnx-gptq/README.md")
        assert "over_limit: onnx-gptq of tiny on cpu: kl_mean" in outcome.text
        assert [status for _, status in project.statuses()] == ["ok", "ok", "over_limit", "ok"]
        shutil.rmtree(project.folder / "results/logs", ignore_errors=True)
    del project.config["variants"]["onnx-gptq"]["limits"]
    assert project.run().code == 0
    assert project.run().started == {}


def test_an_artifact_can_be_asked_for_alone(first, tmp_path):
    outcome = Project(tmp_path, first[0].config).run("results/tiny/variants/onnx", "-n")
    rules = ("download", "export", "optimize", "tokenizer", "variant_fp16")
    assert (outcome.code, outcome.planned) == (0, dict.fromkeys(rules, 1))


def test_a_forced_rule_reaches_the_report(project):
    before = project.rows()
    outcome = project.run(
        "results/report.csv", "--forcerun", "results/tiny/benchmark/onnx/cpu/default/b2-s8.json"
    )
    assert outcome.started == {"benchmark": 1, "report": 1}
    assert [a == b for a, b in zip(before, project.rows(), strict=True)] == [
        True,
        False,
        True,
        True,
    ]


def test_another_config_file_replaces_the_default(project):
    model = project.config["models"]["tiny"]
    (project.folder / "other.yaml").write_text(
        f"models: {{other: {model}}}\nparity: {{length: 64}}\n"
        "variants: {only: {runtime: pytorch, precision: fp32}}\n"
    )
    outcome = project.run("-n", "results/report.csv", "--configfile", "other.yaml")
    assert outcome.code == 0
    assert "results/other/variants/only" in outcome.text
    assert "results/tiny" not in outcome.text
