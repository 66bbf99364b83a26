"""The search against a full grid of made-up figures, and through the real workflow."""

import json
import random
from pathlib import Path

import pytest

from assay.config import Config
from assay.config.candidates import narrowed
from assay.config.loading import load_config
from assay.model import read_outline
from assay.pipeline.search import computed_sizes, next_round, write_tried
from assay.records import RoundRecord, VariantManifest
from assay.report.decision import decide
from assay.report.grid import subjects

from project import Project
from sweeps import DEFAULTS, timing_of, write_quality, write_race
from tiny import TEXT, write_model

SHAPES = {  # SmolLM2-135M's
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# Each kind of weights with its KL, and its speed over int4's. None is what the search assumes.
KINDS = {
    "fp32": (0, 0.25),
    "fp16": (1e-6, 0.4),
    "int8": (0.005, 0.7),
    "gptq-b6": (0.025, 0.8),
    "gptq-b5": (0.04, 0.9),
    "gptq": (0.06, 1),
    "gptq-g128": (0.12, 1.15),
    "int4": (0.25, 1),
    "int4-g128": (0.45, 1.15),
}


@pytest.fixture
def searched(tmp_path, monkeypatch):
    """The decisions of the full grid and of the search, and the search's last round."""
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(SHAPES))
    outline = read_outline(tmp_path)

    def search(goal, seed=0, distance=0, probes=None):
        """`distance` is from a reference. `probes` change the timings before the race."""
        models = {"base": "a/b", "m": {"source": "a/c", "reference": "base"}}
        models = models if distance else {"m": "a/b"}
        config = Config(models=models, goal=goal, benchmark={"batch": 1, "sequence": 8})
        seeded, facts = random.Random(seed), {}
        speeds = {name: seeded.uniform(40, 200) for name in ("kernels", "onnx", "openvino")}
        for subject in subjects(config):
            (kernels, _, kind), variant = (
                subject.variant.partition("-"),
                config.variants[subject.variant],
            )
            kl, pace = KINDS[kind]
            own = {"runtime": variant.runtime, "precision": variant.precision, "kl": kl + distance}
            own |= {"rate": speeds[kernels] * pace, "first": 2000 / speeds[kernels] / pace**0.5}
            facts[subject.variant] = own = (
                DEFAULTS | own | {"size": computed_sizes(variant, outline)["size_mb"] + 1}
            )
            write_quality(subject, own | {"size": round(own["size"])})
            timing_of(
                subject, (1, 8), own | (probes(subject.variant, own) if probes else {})
            ).write(subject.benchmark(1, 8))
        write_race(config, facts)
        last = RoundRecord()
        while not last.is_last:
            last = next_round(config, "m", tmp_path, last)
        write_tried(narrowed(config, {"m": last.verified}), {"m": last}, Path("search.yaml"))
        return decide(config, {}), decide(narrowed(config, {"m": last.verified}), {}), last

    return search


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "goal",
    [
        {},
        {"best": "first_token_ms", "require": {"folder_mb": 120, "kl_mean": 0.03}},
        {"best": "folder_mb", "require": {"kl_mean": 0.05}},
        {"best": "kl_mean", "require": {"folder_mb": 90, "decode_tokens_per_s": 45}},
        {"best": "answer_ms", "require": {"kl_mean": 1e-4}},
    ],
)
def test_it_finds_the_grids_winner_and_verifies_a_few(searched, goal, seed):
    grid, found, last = searched(goal, seed)
    assert found.winner.name in [one.name for one in (grid.winner, *grid.tied)]
    assert len(last.verified) <= 6
    assert len(last.verified) + len(last.ruled_out) == len(grid.standings)


@pytest.mark.parametrize("require", [{"kl_mean": 0.5}, {"kl_mean": 0.007}])
def test_no_gptq_is_paid_for_if_rounding_will_do_or_it_cannot(searched, require):
    _, found, last = searched({"require": require})
    assert found.winner
    assert not any("gptq" in name for name in last.verified)


def test_it_leaves_out_what_the_goal_excludes(searched):
    _, found, last = searched({"exclude": ["Kernels-*", "openvino-*"]})
    assert {name.partition("-")[0] for name in last.timed} == {"onnx"}
    assert found.winner.name == "onnx-gptq"
    assert set(load_config([Path("search.yaml")]).variants) == set(last.verified)


def test_a_fine_tunes_own_distance_is_not_scaled_and_its_base_does_not_compete(searched):
    grid, found, _ = searched({"best": "folder_mb", "require": {"kl_mean": 0.28}}, distance=0.2)
    assert {one.row.model for one in grid.standings} == {"m"}
    assert found.winner.row.variant.endswith("-gptq")


def test_a_disturbed_timing_leaves_it_to_the_race(searched):
    def under_load(_, own):
        return {"first": own["first"] * 5, "disturbed": True}

    goal = {"best": "folder_mb", "require": {"first_token_ms": 20, "kl_mean": 0.03}}
    _, found, _ = searched(goal, probes=under_load)
    assert found.winner.name.endswith("-gptq-b6")


def test_a_requirement_that_is_only_just_met_ends_no_search(searched):
    """Only int4 in groups of 128 is fast enough, and the others seem to be at first."""
    goal = {"best": "kl_mean", "require": {"first_token_ms": 11.2}, "exclude": ["o*", "*gptq*"]}
    _, found, _ = searched(goal, probes=lambda _, own: {"first": 11.1})
    assert found.winner.name == "kernels-int4-g128"


def test_what_is_too_large_is_never_built(searched):
    _, _, last = searched({"require": {"folder_mb": 90}})
    assert not any("fp" in name or "int8" in name for name in last.timed + last.verified)
    assert last.ruled_out["onnx-int8"].startswith("folder_mb would be about 14")


@pytest.mark.parametrize("require", [{"folder_mb": 10}, {"first_token_ms": 1, "kl_mean": 0.1}])
def test_a_goal_out_of_reach_still_has_a_nearest(searched, require):
    _, found, last = searched({"require": require})
    assert (found.winner, len(found.nearest.lacks)) == (None, 1)
    assert len(last.verified) <= 3


def test_what_may_be_the_nearest_is_timed_before_it_is_verified(searched):
    _, found, last = searched({"require": {"folder_mb": 130, "first_token_ms": 8, "kl_mean": 0.1}})
    assert (found.nearest.name, last.verified[-1]) == ("kernels-gptq", "kernels-gptq")
    assert not any("int8" in name for name in last.verified)


@pytest.mark.slow
def test_through_the_workflow(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"t{n},a\n" for n in range(6)))
    config = {
        "models": {"tiny": str(write_model(tmp_path / "model"))},
        "tasks": {
            "Topic": {
                "data": "rows.csv",
                "prompt": "{text}",
                "answer": "label",
                "choices": ["a", "b"],
            }
        },
        "goal": {"best": "folder_mb", "require": {"kl_mean": 1e-3, "topic_drop": 0.5}},
        "calibration": {"samples": 8, "length": 32},
        "parity": {"text": "text.txt", "tokens": 64, "length": 32},
        "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
    }
    project = Project(tmp_path, config)
    assert project.run().code == 0
    best = json.loads(project.read("best.json"))
    manifest = VariantManifest.read(tmp_path / best["folder"])
    assert manifest.settings.precision in ("fp16", "int8")
    on_disk = sum(path.stat().st_size for path in (tmp_path / best["folder"]).iterdir())
    assert best["best"]["folder_mb"] == pytest.approx(on_disk / 1e6, rel=0.01)
    assert best["requirements"]["Topic_drop"]["met"]
    assert not project.run().started

    again = project.run("results/report.csv", "--configfile", "results/search.yaml")
    assert (again.code, again.started.keys() - {"summary", "report"}) == (0, set())
    assert json.loads(project.read("best.json")) == best

    project.config["goal"]["require"]["folder_mb"] = 0.001
    outcome = project.run()
    assert (outcome.code, json.loads(project.read("best.json"))["variant"]) == (1, None)
    assert "No variant meets the goal. The nearest is" in outcome.text

    (tmp_path / "model/model.safetensors").write_bytes(b"truncated")
    assert (project.run().code, (tmp_path / "results/best.json").exists()) == (1, False)
    assert len(list(tmp_path.glob("results/history/*/best.json"))) == 2
