"""Time the entries in turns: the same prompts, threads and token counts, one entry at a time."""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from assay.measure.machine import hardware, usable_cores
from assay.records import Record
from comparison.entries import EVERY_HEAT, FEW_ROUNDS, NEW_TOKENS, Heat, folder
from comparison.process import Worker

HEAT = "heats/{model}/{heat}.json"
PROBE = "bandwidth"

_ORDINARY_TOKENS = (100, 40_000)  # GenAI would take a padding token in a prompt for padding
_KEPT = ("first_token_s", "decode_s", "native_s", "peak_memory_mb")


def run_heat(model: str, name: str, output: Path, log: Path) -> None:
    heat, random = EVERY_HEAT[name], np.random.default_rng(0)
    record: dict[str, Any] = {"hardware": hardware(), "threads": usable_cores()}
    record |= {"rounds": [], "bandwidth_gb_per_s": [], "versions": {}, "first_call_s": {}}
    for sitting in range(heat.sittings):
        with ExitStack() as stack:
            workers = {}
            for entry in heat.entries[: len(heat.main) if sitting else None]:
                worker = Worker(entry, folder(entry, model), heat.sequence + NEW_TOKENS, log)
                workers[entry.name] = stack.enter_context(worker)
                warm_up = _generate(worker, _prompts(heat, random))
                record["versions"] |= warm_up["versions"]
                record["first_call_s"].setdefault(entry.name, warm_up["whole_s"])
            for number in range(heat.rounds):
                # New prompts in each round, so that no engine can answer from a cache.
                prompts = _prompts(heat, random)
                names = list(workers if number < FEW_ROUNDS else heat.main)[
                    :: -1 if number % 2 else 1
                ]
                answers = {name: _generate(workers[name], prompts) for name in names}
                record["rounds"].append({n: {k: a[k] for k in _KEPT} for n, a in answers.items()})
                probed = subprocess.check_output([f"./{PROBE}", str(usable_cores())])
                record["bandwidth_gb_per_s"].append(float(probed))
    Record.model_validate(record).write(output)


def _prompts(heat: Heat, random: np.random.Generator) -> list[list[int]]:
    return random.integers(*_ORDINARY_TOKENS, (heat.batch, heat.sequence)).tolist()


def _generate(worker: Worker, prompts: list[list[int]]) -> dict[str, Any]:
    answer = worker.ask(prompts=prompts, new_tokens=NEW_TOKENS)
    if (counts := list(map(len, answer["tokens"]))) != [NEW_TOKENS] * len(prompts):
        raise RuntimeError(f"{worker.name} made {counts} tokens, not {NEW_TOKENS} in each row")
    return answer
