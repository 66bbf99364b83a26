import json
import re
from types import SimpleNamespace

import pytest
from size.checkpoints import llama_2_7b

from assay.config import Config
from assay.workflow.needs import Needs
from assay.workflow.slurm import Node
from assay.workflow.specs import Specs

from tiny import ROOT

ANY_NODE = Node()
VARIANTS = {
    "rtn": {"runtime": "onnxruntime", "precision": "int4"},
    "gptq": {"runtime": "openvino", "precision": "int4", "method": "gptq"},
}


@pytest.fixture
def declared(tmp_path, monkeypatch):
    """For a hub model with Llama-2-7B's widths, of which only the config has been fetched."""
    monkeypatch.chdir(tmp_path)

    def ask(kind, layers=32, model_type="llama", largest=ANY_NODE, threads=4, **wildcards):
        config = Config(models={"m": "a/b"}, variants=VARIANTS)
        needs = Needs(config, Specs(config, ROOT / "envs").recipes)
        if layers:
            (tmp_path / "config.json").write_text(
                json.dumps(llama_2_7b(layers) | {"model_type": model_type})
            )
            needs.fetched = {"m": tmp_path}
        job = SimpleNamespace(**{"model": "m", "device": "cpu"} | wildcards)
        needs.largest, own = largest, needs(kind)
        return [own["mem_mb"](job), own["disk_mb"](job), own["runtime"](job, threads=threads)]

    return ask


def test_every_rule_declares_its_resources():
    for path in (ROOT / "workflow" / "rules").iterdir():
        text = path.read_text()
        assert len(re.findall(r"^ *rule\b", text, re.MULTILINE)) == text.count("**placement(")


@pytest.mark.parametrize(
    ("kind", "wildcards"),
    [
        ("quantize", {"recipe": "rtn-int4"}),
        ("quantize", {"recipe": "gptq-int4"}),
        ("variant", {"variant": "gptq"}),
        ("reference", {}),
    ],
)
def test_memory_follows_the_largest_layer(declared, kind, wildcards):
    assert declared(kind, 32, **wildcards)[0] == declared(kind, 2, **wildcards)[0] < 12_000


def test_disk_holds_what_is_written(declared):
    assert 3900 < declared("quantize", recipe="rtn-int4")[1] < 6000
    assert 2 * 3900 < declared("variant", variant="gptq")[1] < 12_000
    assert declared("download")[1] > 13_500


def test_a_point_declares_its_cache_unless_it_is_past_the_context(declared):
    one, many, skipped = (
        declared("trial", variant="rtn", batch=batch, sequence=sequence)[0]
        for batch, sequence in (("1", "992"), ("9", "992"), ("9", "5000"))
    )
    assert many - one > 8 * 1024  # a token takes 1 MB
    assert skipped < 3900 < one


def test_a_point_that_just_fills_the_context_is_not_skipped(declared):
    fits, past = (
        declared("trial", variant="rtn", batch="1", sequence=str(sequence))[0]
        for sequence in (4096 - 31, 4096 - 30)
    )
    assert past < 3900 < fits


def test_memory_and_time_follow_the_device(declared):
    point = {"variant": "rtn", "batch": "16", "sequence": "2048"}
    few, many = (declared("trial", threads=threads, **point) for threads in (4, 16))
    on_gpu = declared("trial", device="cuda", **point)
    assert 3900 < on_gpu[0] < few[0] / 4
    assert on_gpu[2] < 30 < many[2] < few[2] / 3


def test_a_point_that_fits_no_node_can_be_submitted_to_be_skipped(declared):
    point = {"variant": "rtn", "batch": "512", "sequence": "2048", "largest": Node(8, 64_000)}
    assert declared("trial", **point)[::2] == [64_000, 1]


def test_a_model_of_unknown_size_declares_little(declared):
    assert declared("reference", layers=0) == declared("small")


def test_a_traced_models_download_declares_room_for_its_weights(declared):
    memory, disk, _ = declared("download", model_type="granite")
    assert 13_500 < disk < memory < 30_000
