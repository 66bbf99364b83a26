"""Kill the workflow at seeded moments, retype the command, and compare with a clean run.

envs/run python tests/kill_and_resume.py --moments 30
"""

import argparse
import hashlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from project import Project
from tiny import write_model

# The last leaves its jobs running.
WAYS = ("SIGKILL to all", "Ctrl-C", "SIGKILL to Snakemake alone")
_JOB = re.compile(
    r"^localrule (\w+):\n(?:.+\n)*? +output: ([^,\n]+).*\n(?:.+\n)*? +jobid: (\d+)", re.M
)
_FINISHED = re.compile(r"^Finished jobid: (\d+) \(Rule: (\w+)", re.M)


@dataclass(frozen=True)
class Moment:
    rule: str
    nth: int  # of its jobs
    after_s: float
    way: str


def start(project, log):
    def with_ctrl_c():  # a shell's background jobs start with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    keys = {"cwd": project.folder, "start_new_session": True, "preexec_fn": with_ctrl_c}
    with log.open("w") as file:
        command = project.command("results/report.csv", "--cores", "1")
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **keys)


def kill(project, moment):
    """Returns the outputs of the jobs that had finished."""
    log = project.folder / "killed.log"
    with start(project, log) as process:
        while log.read_text().count(f"localrule {moment.rule}:") <= moment.nth:
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        time.sleep(moment.after_s)
        with suppress(ProcessLookupError):
            send = os.kill if moment.way == WAYS[2] else os.killpg
            send(process.pid, signal.SIGINT if moment.way == WAYS[1] else signal.SIGKILL)
    text = log.read_text()
    outputs = {job: output for _, output, job in _JOB.findall(text)}
    return {outputs[job] for job, _ in _FINISHED.findall(text)}


def hashes(project):
    """Of every graph, weight and token file, and of anything else in their folders."""
    folders = ("graphs", "weights", "texts", "variants", "reference")
    folders += ("tokenizer", "openvino-tokenizer")
    paths = (path for name in folders for path in project.folder.glob(f"results/*/{name}/**/*"))
    return {
        str(path.relative_to(project.folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_file() and path.name != ".snakemake_timestamp"
    }


def faults(project, finished, expected):
    outcome = project.run("results/report.csv", "--cores", "1", quiet=True)
    if outcome.code:
        return [f"the second run failed:\n{outcome.text}"]
    # After Ctrl-C the tables say what was missing, and so have to be written again.
    redone = finished & {output for _, output, _ in _JOB.findall(outcome.text)}
    redone -= {"results/summary.csv", "results/report.csv"}
    differing = {name for name, _ in hashes(project).items() ^ expected.items()}
    bad = [f"{name} is {status}" for name, status in project.statuses() if status != "ok"]
    return [*(f"{n} was redone" for n in redone), *(f"{n} differs" for n in differing), *bad]


def _clean_run(project):
    """How long each rule's jobs took."""
    log, begun, seconds = project.folder / "clean.log", {}, {}
    with start(project, log) as process:
        while process.poll() is None:
            time.sleep(0.05)
            text = log.read_text()
            for _, _, job in _JOB.findall(text):
                begun.setdefault(job, time.monotonic())
            for job, rule in _FINISHED.findall(text):
                seconds.setdefault(rule, {}).setdefault(job, time.monotonic() - begun[job])
    assert process.returncode == 0, log.read_text()
    return {rule: list(jobs.values()) for rule, jobs in sorted(seconds.items())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--moments", 30), ("--seed", 0), ("--at-once", 2)):
        parser.add_argument(flag, type=int, default=default)
    asked, root = parser.parse_args(), Path(tempfile.mkdtemp())
    gptq = {"precision": "int4", "method": "gptq"}
    config = {
        "models": {"tiny": str(write_model(root / "model"))},
        "variants": {name: {"runtime": name, **gptq} for name in ("onnxruntime", "openvino")},
        "calibration": {"samples": 8, "length": 64},
        "parity": {"tokens": 64, "length": 32},
        "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 3, "runs": 1},
        "answers": {"prompts": ["Hello"], "new_tokens": 4},
    }

    def project(name):
        (root / name).mkdir()
        return Project(root / name, config)

    seconds = _clean_run(clean := project("clean"))
    expected, seeded, moments = hashes(clean), random.Random(asked.seed), []
    for number in range(asked.moments):
        rule = list(seconds)[number % len(seconds)]
        nth = seeded.randrange(len(seconds[rule]))
        # A job spends most of its time on imports, and writes at its end.
        after_s = seconds[rule][nth] * seeded.triangular(0, 1.1, 1)
        moments.append(Moment(rule, nth, after_s, seeded.choice(WAYS)))

    def trial(number, moment):
        own = project(str(number))
        found = faults(own, finished := kill(own, moment), expected)
        print(
            f"{number + 1:2} {moment.way}, {moment.after_s:.1f} s into {moment.rule}, "
            f"{len(finished)} jobs done: {'; '.join(found) or 'identical, nothing redone'}",
            flush=True,
        )
        return bool(found)

    with ThreadPoolExecutor(asked.at_once) as pool:
        failed = sum(pool.map(trial, range(len(moments)), moments))
    print(f"{len(moments) - failed} of {len(moments)} resumed to the same {len(expected)} files.")
    if failed:
        sys.exit(f"The folders are in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
