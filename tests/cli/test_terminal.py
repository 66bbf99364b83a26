"""What `assay run` prints, into a pipe and on a terminal."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tiny import TEXT

COMMAND = [sys.executable, "-m", "assay", "run"]
QUALITY = "results/m/parity/int8/cpu/default.json"


@pytest.fixture(autouse=True)
def _project(builds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(builds.root / "model", "model")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"m": "./model"},
        "variants": {"int8": {"runtime": "onnxruntime", "precision": "int8"}},
        "parity": {"text": "text.txt", "tokens": 32, "length": 32},
        "benchmark": {"batch": 1, "sequence": 8, "new_tokens": 2, "runs": 1},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))


def run(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert "Traceback" not in done.stderr
    return done


def screen(output):
    """What a terminal is left with, by the codes that move up and erase a line."""
    lines, row = [""], 0
    for piece in re.split(r"(\x1b\[[\d;?]*\w|\r|\n)", output):
        if piece == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith(("\x1b", "\r")):
            lines[row] += piece
    return "\n".join(lines).strip()


def test_a_dry_run_then_a_run_then_nothing():
    target = "results/m/weights/rtn-int8"
    planned = run(target, "-n")
    assert (planned.returncode, planned.stderr, Path("results").exists()) == (0, "", False)
    assert re.match(
        r" +jobs +time +disk\nBecause it has not been made:\n"
        r"  download +1 .*\n  quantize +1 .* rtn-int8\n\n"
        r"2 jobs would take about \d+ s on .* and write about \d+ MB",
        planned.stdout,
    )
    done = run(target)
    lines = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    assert (done.returncode, done.stdout, len(lines)) == (0, "", 2)
    assert lines[0].startswith("Running 2 jobs, for about ")
    assert lines[1].startswith("Finished 2 jobs in ")
    (log,) = Path(".snakemake/log").iterdir()
    assert "localrule quantize:" in log.read_text()
    assert run(target).stderr == "Nothing to be done: all that was asked for is up to date.\n"


def test_a_failed_job_is_told_with_its_reason_and_its_log():
    Path("model/tokenizer.json").write_text("{}")
    done = run(QUALITY)
    assert done.returncode == 1
    told = re.search(r"^failed: \w+.*?: (.+) \(log: (\S+)\)$", done.stderr, re.MULTILINE)
    assert told[1] in Path(told[2]).read_text()
    assert re.search(r"^Finished \d+ of \d+ jobs in .*\n\nerror: ", done.stderr, re.MULTILINE)
    assert not re.search("Exception|WorkflowError|Look above|PyTorch was not", done.stderr)


@pytest.mark.slow
def test_a_job_that_slurm_refuses_is_told_with_its_words(monkeypatch):
    Path("bin").mkdir()
    refusal = "echo 'sbatch: error: no such partition' >&2; exit 1"
    scripts = {"sbatch": refusal, "sinfo": "echo 2 8000", "squeue": "true", "sacct": "false"}
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    quick = "--retries", "0", "--slurm-init-seconds-before-status-checks", "1"
    done = run("results/m/graphs/exported", "--profile", "slurm", *quick)
    assert (done.returncode, " of work. " in done.stderr) == (1, True)
    assert re.search(
        r"^failed: export: SLURM sbatch failed.*no such partition.* \(log: ",
        done.stderr,
        re.MULTILINE,
    )


def test_a_mistyped_target_lists_the_near_ones():
    done = run("results/m/variant/int-8")
    assert (done.returncode, done.stderr.splitlines()[:2]) == (
        1,
        [
            "results/m/variant/int-8 is no target of this config. The nearest targets are:",
            "  results/m/variants/int8",
        ],
    )


def test_a_terminal_is_drawn_on_and_left_clean_after_ctrl_c():
    ours, theirs = pty.openpty()
    keys = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "60", "LINES": "24"}
    # A shell's background job, which the tests may be, starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(COMMAND, env=variables, **keys)
    signal.signal(signal.SIGINT, before)
    os.close(theirs)
    output, drawn = b"", None
    with suppress(OSError):  # when the last process has closed the terminal
        while chunk := os.read(ours, 65536):
            output += chunk
            now = screen(output.decode(errors="replace"))
            if not drawn and re.search(
                r"[━─]{20}  \d+/\d+, \d+ s left\n.*waiting: ", now, re.DOTALL
            ):
                drawn = now
                process.send_signal(signal.SIGINT)
    os.close(ours)
    print(drawn, left := screen(output.decode()), sep="\n\n")
    assert process.wait() == 1
    assert re.search(r"^\d+:\d\d  \d+/\d+ jobs, about \d+ s left$", drawn, re.MULTILINE)
    assert "Terminating processes" in left
    assert "the run stopped before this job. Run again." in left
    assert not re.search("─{20}  \\d|waiting: |Traceback", left)
