"""No file is lost, no finished work is done again, and no result is stale."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import assay

from kill_and_resume import WAYS, Moment, kill
from project import Project
from tiny import TEXT, shared, write_model

VARIANT, WEIGHTS = "results/t/variants/v", "results/t/weights/gptq-int4"
FEW = assay.Options(max_new_tokens=4)
TABLES = {"summary": 1, "report": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_model(folder / "model")
    (folder / "parity.txt").write_text(TEXT[::-1], encoding="utf-8")
    (folder / "calibration.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"t": "model"},
        "variants": {"v": {"runtime": "onnxruntime", "precision": "int4", "method": "gptq"}},
        "calibration": {"text": "calibration.txt", "samples": 8, "length": 32},
        "parity": {"text": "parity.txt", "tokens": 32, "length": 32},
        "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
    }
    project = Project(folder, config)
    assert project.run().code == 0
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    project = finished.copy(tmp_path / "copy")
    monkeypatch.chdir(project.folder)
    return project


def files_in(folder):
    """Each one's content and identity, which a file that was written again does not keep."""
    paths = (path for path in Path(folder).glob("*.safetensors") if path.is_file())
    return {p.name: (hashlib.sha256(p.read_bytes()).hexdigest(), p.stat().st_ino) for p in paths}


def without_gptq(project):
    """For tests of other things than GPTQ, which takes seconds."""
    project.config["variants"]["v"] = {"runtime": "onnxruntime", "precision": "int8"}


def scramble(weights):
    """Its last tensor, without a change of its size or its time."""
    before, data = weights.stat(), weights.read_bytes()
    with weights.open("r+b") as file:
        file.seek(-512, os.SEEK_END)
        file.write(data[-256:] + data[-512:-256])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("way", ["model", "link to a text"])
def test_an_input_under_results_is_refused_before_any_job(project, way):
    text = Path("results/t/texts/calibration/texts.jsonl")
    if way == "model":
        project.config["models"]["t"], key = "results/t/source", "models.t"
    else:
        Path("mine.jsonl").symlink_to(text)
        project.config["calibration"]["text"], key = "mine.jsonl", "calibration.text"
    outcome = project.run()
    assert (outcome.code, outcome.started) == (1, {})
    assert f"config.yaml: {key}: " in outcome.text
    assert "Copy it out of there" in outcome.text
    assert (text.exists(), Path("results/t/source/config.json").exists()) == (True, True)


def test_a_rebuild_keeps_what_the_user_put_in_a_variant(project):
    folder = Path(VARIANT)
    (folder / ".git").mkdir()
    (folder / ".git/HEAD").write_text("ref")
    (folder / "serve.py").write_text("print()")
    (folder / "README.md").write_text(f"Ours.\n{(folder / 'README.md').read_text()}\nMore.\n")
    (folder / "tokenizer_config.json").write_text("{}")
    without_gptq(project)
    outcome = project.run("results/t/cards/v.md")
    assert outcome.code == 0
    assert [(folder / name).read_text() for name in (".git/HEAD", "serve.py")] == ["ref", "print()"]
    card, record = (folder / "README.md").read_text(), project.read("t/parity/v/cpu/default.json")
    assert (card[:6], card[-8:], "int8" in card, "int4" in card) == (
        "Ours.\n",
        "\n\nMore.\n",
        True,
        False,
    )
    assert f"| {json.loads(record)['figures']['kl_mean']:.3g} |" in card
    kept = "results/_set_aside/t/variants/v/tokenizer_config.json"
    assert (Path(kept).read_text(), kept in outcome.text) == ("{}", True)
    assert assay.load(folder).generate("a", assay.Options(max_new_tokens=1)).finish in (
        "length",
        "stop",
    )


def test_going_back_to_an_earlier_recipe_finds_its_weights(project):
    before, rows = files_in(WEIGHTS), project.rows()
    project.config["calibration"]["samples"] = 16
    kill(project, Moment("quantize", 0, 0.1, WAYS[1]))
    project.config["calibration"]["samples"] = 8
    outcome = project.run()
    assert (outcome.code, outcome.started["quantize"], files_in(WEIGHTS)) == (0, 0, before)
    assert project.rows() == rows

    project.config["calibration"]["samples"] = 16
    assert (project.run(WEIGHTS).code, files_in(WEIGHTS) == before) == (0, False)
    project.config["calibration"]["samples"] = 8
    assert (project.run().code, files_in(WEIGHTS), project.rows()) == (0, before, rows)


def test_a_touched_file_or_a_copied_project_reruns_nothing(project, tmp_path):
    subprocess.run(["cp", "-r", project.folder, tmp_path / "again"], check=True)
    (tmp_path / "again/model/config.json").touch()
    outcome = Project(tmp_path / "again", project.config).run()
    assert (outcome.code, outcome.started) == (0, {})


def test_a_new_licence_reaches_the_variant_and_reruns_no_measurement(project):
    rows = project.rows()
    Path("model/LICENSE").write_text("Do no harm.")
    outcome = project.run()
    assert outcome.started == {"download": 1, "variant_int4": 1, "card": 1} | TABLES
    (row,) = project.rows()
    assert row.pop("folder_mb") != rows[0].pop("folder_mb")
    assert (outcome.code, [row]) == (0, rows)
    assert Path(VARIANT, "LICENSE").read_text() == "Do no harm."
    assert "Not measured yet" not in Path(VARIANT, "README.md").read_text()


def test_a_comment_in_the_code_reruns_nothing(project, tmp_path):
    package = shutil.copytree(Path(assay.__file__).parent, tmp_path / "site/src/assay")
    (tmp_path / "site/envs").symlink_to(assay.HOME / "envs")
    for module in package.rglob("*.py"):
        module.write_text(module.read_text(encoding="utf-8") + "# a comment\n", encoding="utf-8")
    assert "Nothing to be done" in project.run("-n", PYTHONPATH=str(package.parent)).text


def test_results_without_their_hidden_files_give_no_other_models_rows(project, tmp_path):
    (new := tmp_path / "new/results").mkdir(parents=True)
    subprocess.run(f"cp -a results/* '{new}' && cp -a model *.txt '{new.parent}'", shell=True)
    copied = Project(new.parent, project.config)
    assert copied.run("-n").planned.keys() <= {"all", "card", *TABLES}
    shutil.rmtree(new.parent / "model")
    write_model(new.parent / "model", num_hidden_layers=1)
    without_gptq(copied)
    assert copied.run().code == 0
    assert json.loads(copied.read("t/variants/v/config.json"))["num_hidden_layers"] == 1
    assert copied.rows()[0]["decode_tokens_per_s"] != project.rows()[0]["decode_tokens_per_s"]


def test_other_weights_of_the_same_size_and_time_are_noticed(project):
    assert "Nothing to be done" in project.run("-n").text
    scramble(Path("model/model.safetensors"))
    assert {"quantize", "reference", "parity", "benchmark"} <= project.run("-n").planned.keys()


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_damaged_variant_is_built_again(project, damage):
    data, rows = Path(VARIANT, "model.onnx.data"), project.rows()
    whole = data.read_bytes()
    data.write_bytes(whole[:1000]) if damage == "truncated" else shutil.rmtree(VARIANT)
    outcome = project.run()
    assert (outcome.code, outcome.started["quantize"], outcome.started["variant_int4"]) == (0, 0, 1)
    assert (data.read_bytes(), project.rows()) == (whole, rows)
    assert "1 row: 1 ok" in outcome.text


def test_an_unrelated_report_is_neither_believed_nor_lost(project):
    shutil.rmtree("results")
    shutil.rmtree(".snakemake")
    Path("results").mkdir()
    Path("results/report.csv").write_text("model,accuracy\n")
    Path("model/model.safetensors").write_bytes(b"truncated")
    outcome = project.run()
    assert (outcome.code, project.statuses()) == (1, [("v", "error")])
    assert "1 row: 1 failed" in outcome.text
    assert Path("results/_set_aside/report.csv").read_text() == "model,accuracy\n"


def clean(*flags):
    command = [sys.executable, "-m", "assay", "clean", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def listing():
    return {str(path) for path in Path("results").rglob("*") if not path.is_dir()}


def test_clean_removes_what_is_not_needed_and_no_file_of_the_users(project):
    assert clean() == "There is nothing to remove.\n"
    shutil.copytree(VARIANT, "results/t/variants/backup")
    Path("results/t/variants/latest").symlink_to("v")
    for name in (f"{VARIANT}/serve.py", "results/notes.txt", f"{WEIGHTS}/config.json"):
        Path(name).write_text("mine")
    project.config["variants"] = {"w": {"runtime": "onnxruntime", "precision": "fp32"}}
    project.command()
    before, listed = listing(), clean("-n")
    assert (listing(), f"{VARIANT} (but for your serve.py)" in listed) == (before, True)
    assert clean().splitlines()[:-1] == listed.splitlines()[:-1]
    gone = before - listing()
    kinds = {"variants", "weights", "texts", "parity", "benchmark", "cards"}
    assert {path.split("/")[2] for path in gone if not path.startswith("results/logs")} == kinds
    assert not [path for path in gone if "backup" in path or "texts/parity" in path]
    left = [path.name for folder in (VARIANT, WEIGHTS) for path in Path(folder).iterdir()]
    assert left == ["serve.py", "config.json"]
    assert project.run("-n").planned.keys() == {"all", "variant_fp32", "parity", "card"} | {
        "benchmark",
        "race",
        *TABLES,
    }


def test_the_results_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(shared("results-format-1.tar.gz")) as archive:
        archive.extractall(filter="fully_trusted")
    variants = sorted(Path("results/tiny/variants").iterdir())
    answers = [assay.load(one).generate("Hello", FEW).text for one in variants]
    weights = {folder: files_in(folder) for folder in Path("results/tiny/weights").iterdir()}
    outcome = (project := Project.at(tmp_path)).run()
    assert (outcome.code, outcome.started["quantize"], outcome.started["texts"]) == (0, 0, 0)
    assert {folder: files_in(folder) for folder in weights} == weights
    assert [assay.load(one).generate("Hello", FEW).text for one in variants] == answers
    assert {status for _, status in project.statuses()} == {"ok"}
    assert project.run().started == {}
