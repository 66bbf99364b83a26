"""The inputs that depend on the config. A job depends on a folder through its manifest.

Snakemake compares a small file by checksum, so making the same artifact again reruns nothing.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from assay import layout
from assay.artifact import MANIFEST
from assay.config import Config, Recipe
from assay.model.configuration import read_architecture
from assay.quantize.precisions import choose_group_size
from assay.report.grid import answering, points, subjects, subjects_of
from assay.workflow.specs import SAMPLER, Specs, is_openvino_ir


def manifest(folder: str, **wildcards: str) -> str:
    """With no wildcards, a pattern for a rule."""
    return f"{folder.format(**wildcards) if wildcards else folder}/{MANIFEST}"


def one_of(names: Iterable[str]) -> str:
    """A wildcard constraint. With no names, nothing meets it."""
    return "|".join(map(re.escape, names)) or "(?!)"


def for_texts(specs: Specs, model: str, purpose: str) -> dict[str, str]:
    if specs.config.texts[purpose].text is not None:
        return {}
    return {
        "graph": manifest(layout.OPTIMIZED, model=model),
        "weights": manifest(layout.WEIGHTS, model=model, recipe=SAMPLER.name),
    }


def for_weights(specs: Specs, model: str, recipe: str) -> dict[str, str]:
    if not specs.recipes[recipe].is_calibrated:
        return {}
    inputs = {"calibration": manifest(layout.TEXTS, model=model, purpose="calibration")}
    if start := specs.recipes[recipe].start:
        inputs["start"] = manifest(layout.WEIGHTS, model=model, recipe=start.name)
    if specs.recipes[recipe].method == "gptqmodel":
        inputs["made"] = layout.GPTQMODEL.format(model=model, recipe=recipe)
    return inputs


def gptqmodel_arguments(recipe: Recipe, source: str) -> list[object]:
    """`source` is the model's manifest, which a dry run may not have yet."""
    size = recipe.group_size
    if size is None and Path(source).exists():
        size = choose_group_size(read_architecture(Path(source).parent), recipe.bits, None)
    return [recipe.bits, size, recipe.symmetric]


def for_variant(config: Config, model: str, name: str) -> dict[str, str]:
    variant = config.variants[name]
    tokenizer = layout.OPENVINO_TOKENIZER if is_openvino_ir(variant) else layout.TOKENIZER
    inputs = {"tokenizer": manifest(tokenizer, model=model)}
    if variant.route == "optimum":
        return inputs | {"made": layout.OPTIMUM.format(model=model, variant=name)}
    if variant.path is not None:
        return inputs
    inputs["weights"] = manifest(layout.SOURCE, model=model)
    if variant.recipe:
        inputs["weights"] = manifest(layout.WEIGHTS, model=model, recipe=variant.recipe.name)
    elif variant.is_calibrated:
        inputs["calibration"] = manifest(layout.TEXTS, model=model, purpose="calibration")
    if variant.writes_onnx:
        inputs["graph"] = manifest(
            layout.EXPORTED if variant.is_standard else layout.OPTIMIZED, model=model
        )
    elif variant.runtime == "openvino":
        inputs["exported"] = manifest(layout.EXPORTED, model=model)  # in case it is traced
    return inputs


def for_parity(config: Config, model: str, name: str) -> dict[str, str]:
    inputs = {"reference": manifest(layout.REFERENCE, model=config.reference_of(model))}
    if config.may_share_text and config.variants[name].is_calibrated:
        inputs["unshared"] = layout.OVERLAP.format(model=model)
    return inputs


def for_trial(config: Config, model: str) -> dict[str, str]:
    synthetic = config.benchmark.prompt == "synthetic"
    return {} if synthetic else {"prompts": manifest(layout.PROMPTS, model=model)}


def for_card(config: Config, model: str, name: str) -> list[str]:
    return list({str(subject.parity): None for subject in subjects_of(config, model, name)})


def for_summary(config: Config) -> list[str]:
    return list({str(p): None for s in subjects(config) for p in (s.manifest, s.parity, s.card)})


def for_report(config: Config) -> list[str]:
    timings = [str(s.benchmark(*point)) for s in subjects(config) for point in points(config)]
    return for_summary(config) + timings + [str(s.answers) for s in answering(config)]
