"""Which jobs each kind of change makes due, asked of the plan without Snakemake."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from assay import layout
from assay.checkpoint import pin
from assay.config import Config
from assay.config.loading import load_config
from assay.errors import AssayError
from assay.pipeline import STAGES, Slot, adopt, clean, store
from assay.pipeline.plan import Plan
from assay.quantize.methods import Gptq
from assay.records import Manifest
from assay.runtimes import runtime_named

from as_brought import write_adapter
from plans import due, make
from tiny import TEXT, shared

TABLES = {"summary": 1, "report": 1}
RANKED = {"race": 1} | TABLES
MEASURED = {"parity": 1, "card": 1, "benchmark": 1} | RANKED
SETTINGS = {
    "models": {"m": "model"},
    "variants": {
        "rtn": {"runtime": "onnxruntime", "precision": "int4"},
        "gptq": {"runtime": "openvino", "precision": "int4", "method": "gptq"},
    },
    "calibration": {"text": "calibration.txt", "samples": 4, "length": 32},
    "parity": {"text": "parity.txt", "tokens": 32, "length": 32},
    "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
    "answers": {"prompts": []},
}


def changed(section, **keys):
    return Config(**SETTINGS | {section: SETTINGS[section] | keys})


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


@pytest.fixture(scope="module")
def finished(builds, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        shutil.copytree(builds.root / "model", "model")
        Path("calibration.txt").write_text(TEXT, encoding="utf-8")
        Path("parity.txt").write_text(TEXT[::-1], encoding="utf-8")
        make(Config(**SETTINGS))
    return folder


@pytest.fixture
def config(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy", symlinks=True))
    return Config(**SETTINGS)


def test_no_file_time_and_no_hidden_file_decides(config):
    for number, path in enumerate(sorted(Path().rglob("*"), key=hash)):
        os.utime(path, (number, number))
    shutil.rmtree(".snakemake", ignore_errors=True)
    assert due(config) == {}


@pytest.mark.parametrize(
    ("section", "keys", "expected"),
    [
        ("benchmark", {"sequence": [8, 9]}, {"benchmark": 2, "report": 1}),
        ("benchmark", {"runs": 2}, {"benchmark": 2, "race": 1, "report": 1}),
        (
            "benchmark",
            {"prompt": "english"},
            {"prompts": 1, "benchmark": 2, "race": 1, "report": 1},
        ),
        ("answers", {"prompts": ["Hi."]}, {"answers": 2, "report": 1}),
        (
            "calibration",
            {"samples": 5},
            {"texts": 1, "overlap": 1, "quantize": 1, "variant": 1} | MEASURED,
        ),
        (
            "parity",
            {"tokens": 64},
            {"texts": 1, "overlap": 1, "reference": 1, "parity": 2, "card": 2} | RANKED,
        ),
        ("calibration", {"device": "cpu"}, TABLES),
    ],
)
def test_a_setting_reaches_the_jobs_that_read_it(config, section, keys, expected):
    assert due(changed(section, **keys)) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"limits": {"kl_mean": 1e-9}}, {"card": 1} | RANKED),
        ({"portable": True}, {"variant": 1} | MEASURED),
        ({"group_size": 16}, {"quantize": 1, "variant": 1} | MEASURED),
        ({"symmetric": None}, {}),
    ],
)
def test_a_variants_key_reaches_no_other(config, keys, expected):
    assert due(changed("variants", rtn=SETTINGS["variants"]["rtn"] | keys)) == expected


@pytest.mark.parametrize(
    ("owner", "version", "expected"),
    [
        (Gptq, "version", {"quantize": 1, "variant": 1} | MEASURED),
        (type(runtime_named("openvino")), "version", {"variant": 1} | MEASURED),
        (type(runtime_named("openvino")), "session_version", MEASURED),
        (STAGES[layout.PARITY], "version", {"parity": 2, "card": 2} | RANKED),
    ],
)
def test_a_raised_version_reruns_its_jobs(config, monkeypatch, owner, version, expected):
    monkeypatch.setattr(owner, version, getattr(owner, version) + 1)
    assert due(config) == expected


def test_an_input_that_comes_out_the_same_reruns_nothing_below(config):
    with Path("calibration.txt").open("a") as file:
        file.write(" More, past what is read.")
    assert make(config) == {"texts": 1}


def test_another_generation_config_keeps_the_weights_and_the_graphs(config):
    Path("model/generation_config.json").write_text('{"eos_token_id": [257, 5]}')
    assert not make(config).keys() & {"quantize", "export", "optimize"}
    shipped = json.loads(Path("results/m/variants/rtn/generation_config.json").read_text())
    assert shipped["eos_token_id"] == [257, 5]


def test_a_moved_model_reruns_no_measurement(config):
    Path("model").rename("renamed")
    moved = Config(**SETTINGS | {"models": {"m": "renamed"}})
    assert due(moved) == {"download": 1, "variant": 2, "card": 2} | TABLES
    make(moved)
    assert (due(moved), Manifest.read(Path("results/m/variants/rtn")).source) == ({}, "renamed")


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "model/model.safetensors"])
def test_an_adapter_counts_with_its_base(config, file):
    write_adapter(Path("model"), Path("adapter"))
    adapted = Config(**SETTINGS | {"models": {"m": "adapter"}})
    assert (make(adapted, layout.SOURCE, model="m"), due(adapted)["download"]) == (
        {"download": 1},
        0,
    )
    flip_a_bit(Path(file))
    assert due(adapted)["download"] == 1


@pytest.mark.parametrize(
    ("path", "rule"),
    [
        ("graphs/optimized/model.onnx", "optimize"),
        ("weights/rtn-int4/config.json", "quantize"),
        ("reference/logits.npy", "reference"),
        ("variants/gptq/manifest.json", "variant"),
        ("parity/rtn/cpu/default.json", "parity"),
        ("cards/rtn.md", "card"),
        ("../summary.csv", "summary"),
        ("../report.html", "report"),
    ],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_output_is_due(config, path, rule, is_deleted):
    file = Path("results/m", path)
    file.unlink() if is_deleted else file.write_bytes(file.read_bytes()[:-2] + b"??")
    assert due(config)[rule] == 1


def test_files_for_other_readers_may_be_edited(config):
    Path("results/m/variants/rtn/genai_config.json").write_text("{}")
    Path("results/m/variants/rtn/README.md").unlink()
    assert due(config) == {}


@pytest.mark.parametrize(
    "added", ["\nMine.\n", "\n### Deployment\n\n| a |\n", "\n## Quality\n\nGood.\n"]
)
def test_text_after_a_cards_figures_is_the_users(config, added):
    card = Path("results/m/variants/rtn/README.md")
    card.write_text(card.read_text() + added)
    assert due(config) == {}
    make(changed("variants", rtn={"runtime": "onnxruntime", "precision": "int8"}))
    assert card.read_text().endswith(f"| Met |\n{added}")
    assert (card.read_text().count("Against"), "int4" in card.read_text()) == (1, False)


def test_an_edit_that_our_change_overlaps_is_kept_with_ours_beside_it(config):
    folder = Path("results/m/variants/rtn")
    (folder / "README.md").write_text("All mine.\n")
    make(changed("variants", rtn={"runtime": "onnxruntime", "precision": "int8"}))
    assert (folder / "README.md").read_text().startswith("All mine.\n")
    assert "onnxruntime, int8" in (folder / "README.new.md").read_text()


def test_an_edited_licence_stays_until_the_models_own_changes(config):
    shipped, other = Path("results/m/variants/rtn/LICENSE"), {"precision": "int8"}
    Path("model/LICENSE").write_text("Free.")
    make(config)
    shipped.write_text("Free, says me.")
    make(config := changed("variants", rtn=SETTINGS["variants"]["rtn"] | other))
    assert shipped.read_text() == "Free, says me."
    Path("model/LICENSE").write_text("Not for sale.")
    make(config)
    kept = Path(layout.SET_ASIDE, "m/variants/rtn/LICENSE")
    assert (shipped.read_text(), kept.read_text()) == ("Not for sale.", "Free, says me.")


def test_an_edited_table_is_set_aside(config):
    Path(layout.SUMMARY).write_text(edited := Path(layout.SUMMARY).read_text() + "my note\n")
    assert make(config) == {"summary": 1}
    assert Path(layout.SET_ASIDE, "summary.csv").read_text() == edited


@pytest.mark.parametrize("way", ["its manifest is lost", "a file is added"])
def test_no_stray_file_stays_in_a_source(config, way):
    (stray := Path("results/m/source/added_tokens.json")).write_text("Of another model.")
    if way == "its manifest is lost":
        Path("results/m/source/manifest.json").unlink()
    assert (make(config), stray.exists()) == ({"download": 1}, False)
    assert Path(layout.SET_ASIDE, "m/source", stray.name).read_text() == "Of another model."


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("generation_config.json", {"temperature": 0.5}),
        ("config.json", {"transformers_version": "9"}),
    ],
)
def test_a_field_that_no_session_reads_reruns_no_measurement(config, file, keys):
    path = Path("model", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    way = {"model": "m", "variant": "rtn", "device": "cpu", "settings": "default"}
    ran = make(config, layout.PARITY, **way) + make(
        config, layout.BENCHMARK, **way, batch="1", sequence="8"
    )
    assert ran.keys().isdisjoint({"quantize", "reference", "parity", "benchmark"})


def test_a_hub_model_is_fetched_again_at_its_commit_unless_that_is_forced(config, monkeypatch):
    on_hub, asked = Config(**SETTINGS | {"models": {"m": "a/b"}}), []
    job = STAGES[layout.SOURCE](on_hub, {"model": "m"})
    pinned = {"settings": job.entry.recorded, "revision": "abc"}
    Manifest.read(job.output).model_copy(update=pinned).write(job.output)
    monkeypatch.setattr(pin, "_fetch", lambda model: asked.append(model.revision) or 1 / 0)
    for is_forced in (False, True):
        with pytest.raises(ZeroDivisionError):
            job.run(Path("new"), Slot(is_forced=is_forced))
    assert asked == ["abc", None]


def test_a_later_releases_result_is_not_replaced(config):
    record = Path("results/m/parity/rtn/cpu/default.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(AssayError, match="Upgrade llm-assay"):
        due(config)


def test_a_forced_job_makes_its_consumers_due(config):
    job = STAGES[layout.REPORT](config, {})
    timing = Path("results/m/benchmark/rtn/cpu/default/b1-s8.json")
    assert (Plan().verdict(job).reason, bool(Plan([timing]).verdict(job).reason)) == (None, True)


def test_a_remembered_hash_does_not_outlive_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(store, "_CLOCK_NS", -1)
    (file := Path("large")).write_bytes(bytes(2**20))
    first, stat = store.file_hash(file), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(store, "sha256", None)
        assert store.file_hash(file) == first
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_bytes(b"1" * 2**20)
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.file_hash(file) != first


class Killed(BaseException):
    pass


@pytest.mark.parametrize("pattern", [layout.VARIANT, layout.WEIGHTS])
def test_a_kill_between_any_two_moves_loses_nothing(config, monkeypatch, pattern):
    other = changed("calibration", samples=5)
    job = STAGES[pattern](other, {"model": "m", "variant": "gptq", "recipe": "gptq-int4"})
    for name in ("serve.py", "notes.txt"):
        (job.output / name).write_text(name)
    with monkeypatch.context() as patch:
        settle = store.settle
        patch.setattr(store, "settle", lambda one: one.output == job.output or settle(one))
        make(other, pattern, **job.wildcards)
    staged, moves = Path.cwd(), 0
    while True:
        monkeypatch.chdir(shutil.copytree(staged, staged.with_name(str(moves)), symlinks=True))
        with monkeypatch.context() as patch:
            left = iter(range(moves))
            for real in (os.rename, os.replace, os.unlink, os.rmdir):

                def move(*arguments, real=real, left=left, **keys):
                    if next(left, None) is None:
                        raise Killed
                    return real(*arguments, **keys)

                patch.setattr(os, real.__name__, move)
            try:
                store.settle(job)
                break
            except Killed:
                moves += 1
        job.output.mkdir(exist_ok=True)  # as Snakemake does before a job
        assert make(other, pattern, **job.wildcards) == {}
        assert all((job.output / name).read_text() == name for name in ("serve.py", "notes.txt"))
        assert not [*job.output.parent.glob(".*"), *Path("results").glob("_set_aside")]
    assert moves > 4


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(shared("results-format-1.tar.gz")) as archive:
        archive.extractall(filter="fully_trusted")
    return load_config([Path("config.yaml")])


@pytest.mark.parametrize("has_metadata", [True, False])
def test_the_first_releases_weights_are_adopted(first_release, has_metadata):
    if not has_metadata:
        shutil.rmtree(adopt.METADATA)
    assert not due(first_release).keys() & {"quantize", "texts"}


def test_clean_spares_copies_of_the_first_releases_results(first_release):
    shutil.copytree("results/tiny", "results/tiny-backup", symlinks=True)
    shutil.copytree("results/tiny/weights/gptq-int4", "results/tiny/weights/gptq-int4-keep")
    adopt.adopt(adopt.adoptable(first_release))
    assert [one.path for one in clean.leftovers(first_release)] == [adopt.METADATA]


def test_weights_of_another_text_are_not_adopted(first_release):
    shutil.rmtree(adopt.METADATA)
    manifest = Manifest.read(text := Path("results/tiny/texts/calibration"))
    manifest.settings["samples"] = 4
    manifest.write(text)
    os.utime(text / "manifest.json", (1, 1))
    assert Path("results/tiny/weights/gptq-int4") not in adopt.adoptable(first_release)


def test_weights_of_another_model_are_not_adopted(first_release):
    flip_a_bit(Path("model/model.safetensors"))
    adopt.adopt(adopt.adoptable(first_release))
    make(first_release, layout.SOURCE, model="tiny")
    assert due(first_release)["quantize"] == 2


def test_weights_that_are_older_than_their_source_are_not_adopted(first_release):
    source = Path("results/tiny/source")
    Manifest.read(source).model_copy(update={"revision": "later"}).write(source)
    assert due(first_release)["quantize"] == 2


def test_a_path_in_the_first_releases_config_costs_no_weights(first_release):
    """That release kept it, and this one leaves it out."""
    shutil.rmtree(adopt.METADATA)
    source, config = Path("results/tiny/source"), Path("model/config.json")
    text = json.dumps(json.loads(config.read_text()) | {"_name_or_path": "/home/me/model"})
    for path in (config, source / "config.json"):
        path.write_text(text)
    manifest = Manifest.read(source)
    manifest.files["config.json"].sha256 = store.file_hash(config)
    manifest.write(source)
    os.utime(source / "manifest.json", (1, 1))
    adopt.adopt(adopt.adoptable(first_release))
    assert make(first_release, layout.SOURCE, model="tiny") == {"download": 1}
    assert due(first_release)["quantize"] == 0
