"""Time the entries in turns: the same prompts, threads and token counts, one entry at a time."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from assay.measure.machine import hardware, usable_cores
from assay.records import Record
from comparison.entries import EVERY_HEAT, Heat, folder
from comparison.process import Worker

HEAT = "heats/{model}/{heat}.json"
PROBE = "bandwidth"

_ORDINARY_TOKENS = (100, 40_000)  # GenAI would take a padding token in a prompt for padding
_KEPT = ("first_token_s", "decode_s", "peak_memory_mb", "load_s")
_ROUNDS, _SECONDS = range(3, 16), 25  # past the least number of rounds, it stops after so long
# A rival leaves if its best round is this much slower than another's: after one round, and later.
# Once the time is up, only the fastest stay. The rounds of those who left still count against us.
_MARGINS = (1.6, 1.3)
_WARM_UP_TOKENS = 128

Turns = dict[str, dict[str, Any]]  # one round, by entry


def run_heat(model: str, name: str, output: Path, log: Path) -> None:
    heat, random = EVERY_HEAT[name], np.random.default_rng(0)
    rounds, bandwidths, versions, workers = list[Turns](), [], {}, {}
    shape = heat.batch, heat.sequence + heat.new_tokens
    with ExitStack() as stack:
        for entry in heat.entries:
            worker = Worker(entry, folder(entry, model), shape, log, heat.is_held_to_avx2)
            workers[entry.name] = stack.enter_context(worker)
            prompts = [row[: _WARM_UP_TOKENS // heat.batch] for row in _prompts(heat, random)]
            versions |= _generate(worker, prompts, new_tokens=4)["versions"]
        end = time.monotonic() + _SECONDS
        while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[-1] and time.monotonic() < end):
            # New prompts in each round, so that no engine can answer from a cache.
            prompts, names = _prompts(heat, random), still_in(heat, rounds, time.monotonic() > end)
            with _other_programs(usable_cores() * heat.is_busy):
                order = names[:: -1 if len(rounds) % 2 else 1]
                answers = {n: _generate(workers[n], prompts, heat.new_tokens) for n in order}
            rounds.append({n: {key: own[key] for key in _KEPT} for n, own in answers.items()})
            bandwidths.append(float(subprocess.check_output([f"./{PROBE}", str(usable_cores())])))
    record = {"hardware": hardware(), "threads": usable_cores(), "versions": versions}
    Record.model_validate(record | {"rounds": rounds, "bandwidth_gb_per_s": bandwidths}).write(
        output
    )


def still_in(heat: Heat, rounds: list[Turns], is_late: bool = False) -> list[str]:
    """The entries of the next round."""
    if not rounds:
        return [entry.name for entry in heat.entries]
    close, margin = set(heat.kept), 1 if is_late else _MARGINS[len(rounds) > 1]
    for clock in heat.clocks:
        best = {n: min(turns[n][clock] for turns in rounds if n in turns) for n in heat.rivals}
        close |= {n for n in best if best[n] <= margin * min(best.values())}
    return [entry.name for entry in heat.entries if entry.name in close]


@contextmanager
def _other_programs(count: int) -> Iterator[None]:
    spinning = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def _prompts(heat: Heat, random: np.random.Generator) -> list[list[int]]:
    return random.integers(*_ORDINARY_TOKENS, (heat.batch, heat.sequence)).tolist()


def _generate(worker: Worker, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
    answer = worker.ask(prompts=prompts, new_tokens=new_tokens)
    if (counts := list(map(len, answer["tokens"]))) != [new_tokens] * len(prompts):
        raise RuntimeError(f"{worker.name} made {counts} tokens, not {new_tokens} in each row")
    return answer
