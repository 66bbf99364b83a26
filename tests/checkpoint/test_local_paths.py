"""Files that people share hold a local file's name, and none of its folders."""

import csv
import shutil
from pathlib import Path

import pytest

from assay import artifact
from assay.config import Config
from assay.records import FailedRecord, VariantManifest
from assay.report.grid import subjects
from assay.report.page import write_page
from assay.report.tables import write_report

import foreign
from builds import BUILT
from cards import card_of, holds_a_path


def leaks(folder, tmp_path_factory):
    files = (path for path in folder.iterdir() if not path.is_symlink())
    return [path.name for path in files if holds_a_path(path, tmp_path_factory.getbasetemp())]


@pytest.mark.parametrize(
    ("model", "runtime", "precision", "keys"),
    [
        *(("tied", runtime, "fp32", {}) for runtime in (*BUILT, "pytorch")),
        *(("traced-gpt2", runtime, "fp32", {}) for runtime in (*BUILT, "pytorch")),
        ("traced-gpt2", "onnxruntime", "fp32", {"portable": True}),
        ("tied", "onnxruntime", "int4", {"method": "gptq"}),
        ("tied", "onnxruntime", "int8", {"method": "dynamic"}),
        ("tied", "openvino", "int8", {"method": "nncf"}),
    ],
)
def test_a_variant(builds_of, tmp_path_factory, model, runtime, precision, keys):
    folder = builds_of(model).variant(runtime, precision, **keys)
    assert leaks(folder, tmp_path_factory) == []
    assert f"\n# `model` for {runtime}, {precision}\n" in card_of(folder)


def test_a_traced_graph(builds_of, tmp_path_factory):
    builds = builds_of("traced-gpt2")
    for folder in (builds.exported(), builds.optimized()):
        assert leaks(folder, tmp_path_factory) == []


@pytest.mark.parametrize("runtime", BUILT)
def test_a_ready_made_variant(builds, tmp_path, tmp_path_factory, runtime):
    made = shutil.copytree(builds.variant(runtime, "fp32"), tmp_path / "my export")
    if runtime == "openvino":
        graph, end, _ = (made / "openvino_model.xml").read_text().rpartition("</edges>")
        notes = f'<rt_info><optimum><model value="{tmp_path}/a b/m" /></optimum></rt_info></net>'
        (made / "openvino_model.xml").write_text(graph + end + notes)
    folder = foreign.adopt(builds, made, tmp_path / "variant", runtime)
    assert leaks(folder, tmp_path_factory) == []
    assert VariantManifest.read(folder).settings.path == "my export"
    artifact.verify(folder)


def test_the_tables_and_the_page(tmp_path, monkeypatch):
    """With a reason from this run, one from a stored record, and an option."""
    (model := tmp_path / "my models" / "tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    variant = {"runtime": "openvino", "precision": "fp32"}
    config = Config(
        models={"m": str(model)},
        variants={"a": variant, "b": variant | {"settings": {"options": {"X": str(model)}}}},
        benchmark={"batch": [1], "sequence": [8]},
    )
    first, second = subjects(config)
    failures = {first.manifest: f"download: {model}/config.json is missing."}
    FailedRecord(error=f"no '{tmp_path}/gone too/x.onnx'").write(second.manifest)
    write_report(config, Path("report.csv"), failures)
    write_page(config, Path("report.html"), failures)
    assert not any(holds_a_path(Path(name), tmp_path) for name in ("report.csv", "report.html"))
    with Path("report.csv").open(encoding="utf-8") as file:
        one, other = csv.DictReader(file)
    assert one["reason"].startswith("download: config.json is missing.;")
    assert other["reason"].startswith("no 'x.onnx';")
    assert (one["source"], other["runtime_settings"]) == ("tiny", "X=tiny")


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("/a/b/c.json is missing. Delete /a/b and run.", "c.json is missing. Delete b and run."),
        ("no file:///a/b or ~/me/c (key=/a/d/), x:/a/e", "no b or c (key=d/), x:e"),
        ("{tmp}/my models/old one/x.bin is bad", "x.bin is bad"),
        ("{tmp}/results/m/source has changed", "results/m/source has changed"),
        ("which starts from {tmp}/my models. See a/b", "which starts from my models. See a/b"),
        ("OSError: '/gone/a b/c d' or \"/e f/g\"", "OSError: 'c d' or \"g\""),
        *(
            (same, same)
            for same in (
                "https://hub.example/a/b and hf://datasets/a/b/c.csv",
                "3 tokens/s, a / b, </s>, <br/>, ./a/b, ../c/d (log: results/logs/m/x.log)",
            )
        ),
    ],
)
def test_a_message(tmp_path, monkeypatch, message, shared):
    from assay.config.text import without_folders

    (tmp_path / "my models" / "old one").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert without_folders(message.format(tmp=tmp_path)) == shared
