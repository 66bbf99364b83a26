"""The targets that are near to one that was mistyped."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import product

from assay import layout
from assay.config import Config
from assay.errors import AssayError
from assay.pipeline import STAGES, wildcards_in
from assay.pipeline.stages.weights import recipes

_SHOWN = 3
_LEAST_LIKENESS = 0.6
_BEHIND_THE_BEST = 0.1  # in likeness
_LONGEST = 300  # characters that are compared


def near(typed: str, config: Config, rules: Iterable[str] = ()) -> list[str]:
    """The nearest first. All targets start alike, so that part does not count."""
    start = f"{layout.RESULTS}/"
    asked = typed[:_LONGEST].lower().removeprefix("./").removeprefix(start)
    scores = {
        one: _likeness(asked, one.removeprefix(start)) for one in (*_targets(asked, config), *rules)
    }
    least = max(_LEAST_LIKENESS, max(scores.values()) - _BEHIND_THE_BEST)
    best = sorted(scores, key=lambda one: -scores[one])[:_SHOWN]
    return [one for one in best if scores[one] >= least]


def advice(typed: str, config: Config, rules: Iterable[str] = ()) -> str:
    if found := near(typed, config, rules):
        return "\n  ".join(["The nearest targets are:", *found])
    return f"The usual targets are {layout.REPORT} and {layout.SUMMARY}. docs/running.md has all."


def _targets(asked: str, config: Config) -> Iterator[str]:
    """There may be 100,000, so each wildcard takes only the values nearest to a typed part."""
    variants = config.variants.values()
    settings = [one for variant in variants for one in config.settings_of(variant)]
    parts = [*asked.removesuffix(".json").split("/"), *re.findall(r"\d+", asked)]
    typed_point = re.search(r"\bb([1-9]\d*)-s([1-9]\d*)", asked)  # which need not be in the grid
    choices: dict[str, Iterable[object]] = {
        "model": config.models,
        "variant": config.variants,
        "recipe": recipes(config),
        "purpose": config.texts,
        "task": config.tasks,
        "device": [device for variant in variants for device in config.devices_of(variant)],
        "settings": [own.id for one in settings for own in (one, one.for_parity)],
        "batch": [typed_point[1]] if typed_point else config.benchmark.batch,
        "sequence": [typed_point[2]] if typed_point else config.benchmark.sequence,
    }
    nearest = {
        name: sorted(
            dict.fromkeys(map(str, values)),
            key=lambda value: -max(_likeness(part, value) for part in parts),
        )[:_SHOWN]
        for name, values in choices.items()
    }
    for pattern, stage in STAGES.items():
        names = wildcards_in(pattern)
        for values in product(*(nearest.get(name, []) for name in names)):
            job = stage(config, dict(zip(names, values, strict=True)))
            if job.form == "temporary":
                break
            with suppress(AssayError):  # such as for another variant's settings
                job.check_target()
                yield from (str(job.output), *stage.beside)


def _likeness(typed: str, known: str) -> float:
    return SequenceMatcher(None, typed, known.lower(), autojunk=False).ratio()
