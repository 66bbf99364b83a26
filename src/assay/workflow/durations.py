"""The time that each kind of job asks a cluster for: several times what two cores take."""

import math
from typing import Any

from assay.config import Config, Recipe
from assay.config.devices import kind_of
from assay.sources.documents import report_prompts

_START = 5.0  # minutes, for imports over a shared file system
# Minutes for each billion weights.
_FIXED = {"download": 10, "graph": 2, "variant": 3, "gptq_checkpoint": 3, "outside": 120}
_PER_PROMPT_TOKEN, _PER_STEP = 0.0008, 0.008
_PER_CALIBRATED_TOKEN, _PER_DISTILL_STEP = 0.005, 4
_THREADS = 4  # up to which those hold. A prompt gains from more, and a token step may not.
_CUDA = 100, 10  # times as fast on a prompt and in a step; a low guess


def minutes(
    kind: str, weights: int, config: Config, recipes: dict[str, Recipe], job: Any, threads: int
) -> int:
    """`job` is its wildcards."""
    is_cuda = kind_of(getattr(job, "device", "cpu")) == "cuda"
    gains = _CUDA if is_cuda else (max(1, threads / _THREADS), 1)
    per_token, per_step = _PER_PROMPT_TOKEN / gains[0], _PER_STEP / gains[1]
    calibration, parity, start = config.calibration, config.parity, _START
    work: float = _FIXED.get(kind, 0)
    if kind == "texts" and (text := config.texts[job.purpose]).text is None:
        work = text.length * (per_step + text.samples * per_token) * 2
    elif kind == "quantize":
        recipe = recipes[job.recipe]
        work = (
            5
            + recipe.is_calibrated
            * calibration.samples
            * calibration.length
            * _PER_CALIBRATED_TOKEN
        )
        work += recipe.steps * _PER_DISTILL_STEP if recipe.start else 0
    elif kind == "variant" and config.variants[job.variant].transform:
        work = _FIXED["outside"]
    elif kind in ("reference", "parity"):
        steps = 200 + len(report_prompts(config.answers)) * config.answers.new_tokens
        work = 3 + (parity.tokens + 8 * parity.length) * per_token + steps * per_step
    elif kind == "trial":
        grid = config.benchmark
        tokens = int(job.batch) * (int(job.sequence) + grid.new_tokens)
        once = tokens * per_token + grid.new_tokens * per_step
        work = 1 + (grid.warmup + grid.runs) * once
        # A group's time is the sum of its points'.
        start = 2 * _START if "compile-true" in getattr(job, "settings", "") else 1
    return math.ceil(start + work * weights / 1e9)
