"""Whole runs of `assay run`, timed by the clock, in build/decisions."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import yaml

from assay.config.candidates import candidates

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = yaml.safe_load((ROOT / "examples/ticket-classifier.yaml").read_text())
TICKETS["models"] = {"m": MODEL}
TICKETS["tasks"]["tickets"]["data"] = str(ROOT / "examples/tickets.csv")
GOALS = {
    "classifier": TICKETS["goal"],
    "fastest": {"at": {"batch": 1, "sequence": 128, "new_tokens": 32}},
    "smallest": {"best": "folder_mb", "at": TICKETS["goal"]["at"], "require": {"kl_mean": 0.05}},
}
# Two processes that each work and rest for up to three seconds at a time.
LOAD = """
import random, time
while True:
    end = time.time() + 3 * random.random()
    while time.time() < end: pass
    time.sleep(3 * random.random())"""


def fresh(name):
    shutil.rmtree(folder := ROOT / "build/decisions" / name, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run(folder, *arguments, checkout=ROOT):
    """The seconds that it took, and each line that it printed with its time."""
    command = [sys.executable, "-m", "assay", "run", *arguments]
    start, environment = time.monotonic(), os.environ | {"PYTHONPATH": str(checkout / "src")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        lines = [(time.monotonic() - start, line) for line in process.stdout]
    with (folder / "output.txt").open("a") as file:
        file.writelines(f"{seconds:6.0f} {line}" for seconds, line in lines)
    return time.monotonic() - start, lines


def decide(folder, config, *arguments):
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    seconds, lines = run(folder, *arguments)
    if not any(line.startswith("Goal:") for _, line in lines):
        sys.exit(f"The run failed. See {folder / 'output.txt'}.")
    return seconds, json.loads((folder / "results/best.json").read_text())


def search(*names):
    """Each search starts from nothing. The grid is built once, and raced again for each goal."""
    goals = {name: GOALS[name] for name in names or GOALS}
    searched = {}
    for name, goal in goals.items():
        seconds, best = searched[name] = decide(fresh(name), TICKETS | {"goal": goal})
        print(f"{name}: the search took {seconds:.0f} s. {best['summary']}", flush=True)
    every = {n: one.model_dump(exclude_unset=True) for n, one in candidates("cpu").items()}
    folder, grid_s = fresh("grid"), None
    for name, goal in goals.items():
        seconds, best = decide(folder, TICKETS | {"goal": goal, "variants": every})
        grid_s, (search_s, found) = grid_s or seconds, searched[name]
        agrees = found["variant"] in [one["variant"] for one in (best, *best["tied"])]
        print(
            f"{name}: the grid of {len(every)} took {grid_s:.0f} s. {best['summary']} The search "
            f"{'agrees' if agrees else 'DISAGREES'}, in {search_s / grid_s:.2f} of the time.",
            flush=True,
        )


@contextmanager
def load():
    processes = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(2)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def ties():
    """Three variants of the same bytes: ten runs on a quiet machine, five under load, and five in
    which the third joins two that were timed under load."""
    same = {"runtime": "onnxruntime", "precision": "int8", "kernels": "assay"}
    folder, winners = fresh("ties"), 0

    def config(names, **benchmark):
        return {
            "models": {"m": MODEL},
            "variants": {name: dict(same) for name in names},
            "benchmark": {"batch": 1, "sequence": 32, "new_tokens": 16} | benchmark,
            "answers": {"prompts": []},
        }

    for way in ["quiet"] * 10 + ["loaded"] * 5 + ["added"] * 5:
        for stale in ("m/benchmark", "_race"):
            shutil.rmtree(folder / "results" / stale, ignore_errors=True)
        if way == "added":
            (folder / "config.yaml").write_text(yaml.safe_dump(config("ab")))
            with load():
                run(folder, *(f"results/m/benchmark/{n}/cpu/default/b1-s32.json" for n in "ab"))
        with load() if way == "loaded" else nullcontext():
            _, best = decide(folder, config("abc"))
        winners += not best["tied"]
        print(f"{way}: {best['summary']} Lead {best['lead']['ratio']:.2f}.", flush=True)
    print(f"{winners} of 20 runs named a winner.")


def first_run(*checkouts):
    """`assay run MODEL` in an empty folder, with the model in the hub's cache."""
    for checkout in (ROOT, *(Path(one).resolve() for one in checkouts)):
        seconds, lines = run(fresh(f"first-run-{checkout.name}"), MODEL, checkout=checkout)
        table = next((at for at, line in lines if line.startswith(("So far", "Goal:"))), seconds)
        print(f"{checkout.name}: {seconds:.0f} s, a table after {table:.0f} s, {len(lines)} lines")


if __name__ == "__main__":
    commands = {"search": search, "ties": ties, "first-run": first_run}
    if sys.argv[1:2] not in ([name] for name in commands):
        sys.exit(f"Name one of: {', '.join(commands)}.")
    commands[sys.argv[1]](*sys.argv[2:])
