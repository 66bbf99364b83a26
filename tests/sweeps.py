"""The records of a run, without the run."""

from pathlib import Path

from assay import layout
from assay.config import Config
from assay.records import (
    AnswersRecord,
    BenchmarkRecord,
    Entry,
    ParityFigures,
    ParityRecord,
    RaceRecord,
    SkippedRecord,
    VariantManifest,
)
from assay.report.grid import answering, points, subjects

# Figures of each variant. A function of (subject, batch, sequence) may stand for a timing's figure.
DEFAULTS = {
    "runtime": "onnxruntime",
    "precision": "int4",
    "rate": 50.0,
    "first": 20.0,
    "spread": 0.02,
    "size": 100.0,
    "memory": 400.0,
    "gpu": None,
    "kl": 0.2,
    "top1": 0.8,
    "hardware": "CPU A",
    "checked_on": None,
    "text": "Paris.",
    "settings": None,
    "limits": None,
    "threads": 2,
    "disturbed": False,
    "paces": (1,) * 5,  # how fast it is in each round of the race, over its usual
}
TORCH = {"runtime": "pytorch", "precision": "fp32", "kl": 0.0, "top1": 1.0}
_ORIGIN = {"source": "b", "revision": None}


def write_sweep(variants, batch=(1,), sequence=(8,), prompts=(), model="m", goal=None, **grid):
    """Write the records of a run, and return its config. A rate of None skips a point."""
    facts = {name: DEFAULTS | own for name, own in variants.items()}
    keys = ("runtime", "precision", "settings", "limits")
    config = Config(
        models={"m": "a/b"},
        variants={f"v{n}": {key: own[key] for key in keys} for n, own in enumerate(facts.values())},
        benchmark={"batch": list(batch), "sequence": list(sequence), **grid},
        answers={"prompts": list(prompts)},
        goal=goal,
    )
    # Past the config's own check of names, on which the page must not depend.
    named = dict(zip(facts, config.variants.values(), strict=True))
    config = config.model_copy(update={"variants": named, "models": {model: config.models["m"]}})
    for subject in subjects(config):
        write_quality(subject, facts[subject.variant])
        for point in points(config):
            timing_of(subject, point, facts[subject.variant]).write(subject.benchmark(*point))
    write_race(config, facts)
    for subject in answering(config):
        text = facts[subject.variant]["text"]
        answers = [{"prompt": prompt, "text": text, "finish": "length"} for prompt in prompts]
        AnswersRecord(**_ORIGIN, new_tokens=48, answers=answers).write(subject.answers)
    return config


def quality(**figures):
    """Those that are not given are flawless."""
    flawless = {"top1_agreement": 1.0, "perplexity_ratio": 1.0}
    return ParityFigures(**dict.fromkeys(ParityFigures.model_fields, 0.0) | flawless | figures)


def _conditions(subject, own, hardware):
    return _ORIGIN | {
        "runtime_settings": {"compute": "fp32"},
        "threads": subject.settings.threads or own["threads"],
        "hardware": hardware,
        "versions": {"x": "1"},
    }


def write_quality(subject, own):
    VariantManifest(
        **_ORIGIN,
        settings={"runtime": own["runtime"], "precision": own["precision"]},
        size_bytes=own["size"] * 1e6,
        parameters=200_000_000,
    ).write(subject.manifest.parent)
    ParityRecord(
        figures=quality(kl_mean=own["kl"], top1_agreement=own["top1"]),
        text={"text": "=1+1.txt", "samples": 2, "length": 16},
        **_conditions(subject, own, own["checked_on"] or own["hardware"]),
    ).write(subject.parity)


def write_race(config, facts):
    """Beside the entries of other models, which an earlier call may have written."""
    point, path = config.goal_point("cpu"), Path(layout.RACE.format(device="cpu"))
    entries = RaceRecord.read(path).entries if path.exists() else {}
    for subject in subjects(config):
        own, at = facts[subject.variant], (point.batch, point.sequence)
        turns = {n: timing_of(subject, at, own, pace) for n, pace in enumerate(own["paces"])}
        is_skipped = isinstance(turns[0], SkippedRecord)
        entries[subject.id] = Entry(skipped=turns[0].skipped) if is_skipped else Entry(turns=turns)
    RaceRecord(point=point, entries=entries).write(path)


def timing_of(subject, point, own, pace=1):
    own = {key: value(subject, *point) if callable(value) else value for key, value in own.items()}
    if own["rate"] is None:
        return SkippedRecord(skipped="past the context")
    own |= {"rate": own["rate"] * pace, "first": own["first"] / pace}
    first_s, decode_s = own["first"] / 1000, point[0] * 7 / own["rate"]
    around = [1 + own["spread"] * step for step in (-0.5, -0.5, 0, 0.5, 0.5)]
    figures = {
        "answer_ms": 1000 * (first_s + decode_s),
        "decode_tokens_per_s": own["rate"],
        "decode_p90_tokens_per_s": own["rate"] * (1 - own["spread"] / 2),
        "decode_spread": own["spread"],
        "first_token_ms": own["first"],
        "first_token_p90_ms": own["first"] * (1 + own["spread"] / 2),
        "first_token_spread": own["spread"],
        "peak_memory_mb": own["memory"],
        "gpu_memory_mb": own["gpu"],
        "prompt_tokens_per_s": 1000.0,
        "cpu_percent": 100.0,
    }
    work = {"batch": point[0], "sequence": point[1], "new_tokens": 8, "warmup": 0, "runs": 5}
    return BenchmarkRecord(
        point=work | {"device": subject.device},
        figures=figures,
        samples=[
            {"first_token_s": first_s * by, "decode_s": decode_s / by, "cpu_s": 1} for by in around
        ],
        is_disturbed=own["disturbed"],
        **_conditions(subject, own, own["hardware"]),
    )
