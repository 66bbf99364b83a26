"""Each job's `params`: everything that decides its result, as JSON that Snakemake can compare.

A spec carries a hash of the specs upstream. Without it, the results downstream of an edited
variant that then failed would still look current.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from assay.artifact import versions
from assay.config import Config, Point, Recipe, Settings, Variant
from assay.config.sections import BUILT_IN_PROMPTS
from assay.config.text import user_path
from assay.errors import AssayError
from assay.report.grid import subjects_of
from assay.report.page import ASSETS
from assay.runtimes import find_graph, runtime_named
from assay.sources.documents import report_prompts
from assay.sources.files import local_files
from assay.workflow.fingerprint import fingerprint

SAMPLER = Recipe(method="rtn", bits=8)  # the build that writes the built-in texts


def settings_of(spec: str) -> dict[str, Any]:
    return json.loads(spec)["settings"]


def is_openvino_ir(variant: Variant) -> bool:
    """Whether it takes the OpenVINO tokenizer. A static variant is of ONNX files."""
    return variant.runtime == "openvino" and not variant.writes_onnx


class Specs:
    def __init__(self, config: Config, environments: Path) -> None:
        self.config, self._environments = config, environments
        self.optimum_script = environments / "optimum_export.py"
        self.gptqmodel_script = environments / "gptqmodel_quantize.py"
        self.gptqmodel_environment = environments / "gptqmodel.yaml"
        self._swept = {name: config.settings_of(v) for name, v in config.variants.items()}
        recipes = [SAMPLER, *(variant.recipe for variant in config.variants.values())]
        recipes += [recipe.start for recipe in recipes if recipe]
        self.recipes = {recipe.name: recipe for recipe in recipes if recipe}
        self._asked = _digest(list(map(repr, report_prompts(config.answers))))
        self._sources = {name: self._source(name) for name in config.models}

    def source(self, model: str) -> str:
        return self._sources[model]

    def graph(self, model: str) -> str:
        return _spec("graphs", {}, [self.source(model)])

    def tokenizer(self, model: str) -> str:
        return _spec("tokenizer", {}, [self.source(model), _installed(*_ONNX_GENAI)])

    def openvino_tokenizer(self, model: str) -> str:
        return _spec("openvino_tokenizer", {}, [self.source(model), _installed("openvino-genai")])

    def texts(self, model: str, purpose: str) -> str:
        section = self.config.texts[purpose]
        settings = {"text": section.text, "samples": section.samples, "length": section.length}
        if section.text is None:
            return _spec("texts", settings, [self.graph(model), self.weights(model, SAMPLER.name)])
        after = [self.source(model), _stamp([user_path(section.text)])]
        return _spec("user_texts", settings | {"column": section.column}, after)

    def overlap(self, model: str) -> str:
        return _spec("overlap", {}, [self.texts(model, purpose) for purpose in self.config.texts])

    def weights(self, model: str, recipe: str) -> str:
        after = [self.source(model)]
        if self.recipes[recipe].is_calibrated:
            after.append(self.texts(model, "calibration"))
        if start := self.recipes[recipe].start:
            after.append(self.weights(model, start.name))
        if self.recipes[recipe].method == "gptqmodel":
            files = (self.gptqmodel_environment, self.gptqmodel_script)
            after += [file.read_text(encoding="utf-8") for file in files]
        return _spec("quantize", self.recipes[recipe].settings, after)

    def gptq_checkpoint(self, model: str, recipe: str) -> str:
        return _spec("gptq_checkpoint", {}, [self.weights(model, recipe)])

    def variant(self, model: str, name: str) -> str:
        variant = self.config.variants[name]
        tokenizer = (self.openvino_tokenizer if is_openvino_ir(variant) else self.tokenizer)(model)
        if variant.route == "optimum":
            after = [self.optimum(model, name), tokenizer]
            return _spec("foreign_variant", variant.resolved, after)
        if variant.path is not None:
            files = sorted(find_graph(user_path(variant.path), variant.runtime).parent.iterdir())
            stamp = _stamp(
                file for file in files if file.is_file() and file.suffix.lower() not in _NOTES
            )
            return _spec("foreign_variant", variant.resolved, [tokenizer, stamp])
        recipe = variant.recipe
        after = [self.weights(model, recipe.name) if recipe else self.source(model), tokenizer]
        if variant.runtime != "pytorch":
            after.append(self.graph(model))
        if transform := variant.transform:
            after += [self.texts(model, "calibration")] if transform.is_calibrated else []
            return _spec("transformed_variant", variant.resolved | transform.settings, after)
        settings: dict[str, Any] = variant.resolved | (recipe.settings if recipe else {})
        settings.pop("bits", None)
        return _spec(
            "onnx_variant" if variant.writes_onnx else f"{variant.runtime}_variant", settings, after
        )

    def optimum(self, model: str, name: str) -> str:
        files = [self.optimum_environment(name), self.optimum_script]
        texts = [file.read_text(encoding="utf-8") for file in files]
        after = _digest([self.source(model), *texts])
        return json.dumps({"settings": self.config.variants[name].resolved, "after": after})

    def optimum_environment(self, name: str) -> Path:
        is_onnx = self.config.variants[name].runtime == "onnxruntime"
        return self._environments / ("optimum.yaml" if is_onnx else "optimum-intel.yaml")

    def prompts(self, model: str) -> str:
        prompt = self.config.benchmark.prompt
        stamp = _stamp([] if prompt in BUILT_IN_PROMPTS else [user_path(prompt)])
        return _spec("prompts", {"prompt": prompt}, [self.source(model), stamp])

    def reference(self, model: str) -> str:
        return _spec("reference", {}, [self.texts(model, "parity")])

    def parity(self, model: str, variant: str, device: str, settings: str) -> str:
        after = [*self.running(model, variant), self.reference(self.config.reference_of(model))]
        verified = [one.for_parity for one in self._swept[variant]]
        return _spec("parity", _chosen(variant, settings, verified), after)

    def answers(self, model: str, variant: str, device: str, settings: str) -> str:
        verified = [one.for_parity for one in self._swept[variant]]
        asked = self.config.answers.model_dump() | {
            "settings": _chosen(variant, settings, verified)
        }
        return _spec("answers", asked, [*self.running(model, variant), self._asked])

    def card(self, model: str, variant: str) -> str:
        config, keys = self.config, self.config.variants[variant]
        verified = {
            (s.device, s.settings.for_parity.id): config.limits_of(keys, s.settings, model)
            for s in subjects_of(config, model, variant)
        }
        limits = {name: one.model_dump(exclude_none=True) for (_, name), one in verified.items()}
        after = [self.parity(model, variant, *way) for way in sorted(verified)]
        return _spec("card", {"limits": limits}, after)

    def trial(
        self, stage: str, model: str, variant: str, device: str, settings: str, **sizes: str
    ) -> str:
        """For the stages `benchmark` and `profile`. `sizes` are the batch and the sequence."""
        shared = self.config.benchmark.model_dump(include={"new_tokens", "warmup", "runs"})
        after = self.running(model, variant)
        if self.config.benchmark.prompt != "synthetic":
            after.append(self.prompts(model))
        if stage == "profile":
            shared |= {"warmup": 1, "runs": 1}
            runtime = runtime_named(self.config.variants[variant].runtime)
            after.append(fingerprint(runtime.module("run")))
        point = Point.model_validate(shared | sizes | {"device": device})
        chosen = _chosen(variant, settings, self._swept[variant])
        return _spec(stage, {"point": point.model_dump(), "settings": chosen}, after)

    def table(self, with_grid: bool) -> str:
        settings = self.config.model_dump(exclude=None if with_grid else _NOT_IN_SUMMARY)
        # Not sorted, because the rows follow the config's order.
        limits = [
            self.config.limits_of(variant, chosen, model).model_dump_json()
            for model in self.config.models
            for variant in self.config.variants.values()
            for chosen in self.config.settings_of(variant)
        ]
        spec = {"settings": settings, "code": _report_code(with_grid)}
        return json.dumps(spec | {"after": _digest(limits)})

    def _source(self, name: str) -> str:
        model = self.config.models[name]
        return _spec("download", model.files, [_stamp(local_files(model))])

    def running(self, model: str, variant: str) -> list[str]:
        """What decides a measurement of this variant: it, its session, its runtime's version."""
        runtime = runtime_named(self.config.variants[variant].runtime)
        installed = map(_version, runtime.libraries)
        return [self.variant(model, variant), fingerprint(runtime.session_module), *installed]


_GRID_KEYS = {"batch", "sequence", "prompt", "new_tokens", "warmup", "runs"}
_NOT_IN_SUMMARY: dict[str, Any] = {"benchmark": _GRID_KEYS, "answers": True}
# Any other file beside a ready-made graph may hold its weights.
_NOTES = {".yaml", ".yml", ".txt", ".md", ".csv", ".log", ".py", ".sh"}
_ONNX_GENAI = [f"onnxruntime-genai{build}" for build in ("", "-cuda", "-directml")]


@cache
def _installed(*builds: str) -> str:
    """A loader's version, so that installing or upgrading it has the tokenizer checked again."""
    for name in builds:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


@cache
def _version(library: str) -> str:
    return repr(list(versions([library]).items())[1:])


def _spec(stage: str, settings: dict[str, Any], after: Sequence[str]) -> str:
    code = stage
    return json.dumps({"settings": settings, "code": code, "after": _digest(after)}, sort_keys=True)


def _report_code(with_page: bool) -> str:
    code = [fingerprint("assay.report.tables")]
    if with_page:
        assets = sorted(ASSETS.iterdir())
        code += [fingerprint("assay.report.page"), *(f.read_text(encoding="utf-8") for f in assets)]
    return _digest(code)


def _chosen(variant: str, settings: str, known: list[Settings]) -> dict[str, Any]:
    """The runtime settings that an id in a target's path stands for."""
    by_id = {one.id: one for one in known}
    if settings not in by_id:
        raise AssayError(f"{variant} has no settings {settings}. Use one of: {', '.join(by_id)}.")
    return by_id[settings].chosen


def _stamp(files: Iterable[Path]) -> str:
    """Changes when one of the user's files does, without reading it."""
    stats = [(path.name, path.stat()) for path in files if path.exists()]
    return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
