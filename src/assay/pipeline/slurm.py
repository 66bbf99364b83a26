"""What the submit host asks Slurm, beside what Snakemake's executor does."""

import getpass
import math
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from assay.errors import AssayError

_LOGS = Path(".snakemake/slurm_logs")


@dataclass(frozen=True)
class Node:
    cpus: float = math.inf
    memory_mb: float = math.inf


def largest_node() -> Node:
    """The most of each that any node has. Slurm refuses a job that asks for more."""
    listed = _ask("sinfo", "--Node", "--format", "%c %m")
    sizes = [(int(c), int(m)) for c, m in re.findall(r"^(\d+) (\d+)$", listed, re.MULTILINE)]
    return Node(*map(max, zip(*sizes, strict=True)))


def own_jobs() -> list[str]:
    """The ids of those that the executor submitted from this folder, and that have not ended."""
    if not _LOGS.is_dir():
        return []
    try:
        listed = _ask("squeue", "--user", getpass.getuser(), "--format", "%i|%k|%Z")
    except AssayError as error:
        raise AssayError(
            f"a killed run may have left jobs. {error} If you are sure that none is left, "
            f"delete {_LOGS}."
        ) from None
    jobs = (line.split("|", 2) for line in listed.splitlines() if line.count("|") > 1)
    # The executor's comments start so, which spares a job of the user's own in this folder.
    return [
        job for job, comment, at in jobs if comment.startswith("rule_") and Path(at) == Path.cwd()
    ]


def cancel(jobs: list[str]) -> None:
    subprocess.run(["scancel", *jobs], check=False, capture_output=True)


def _ask(program: str, *flags: str) -> str:
    if not shutil.which(program):
        return ""
    command = [program, "--noheader", *flags]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    if done.returncode:
        said = " ".join(done.stderr.split())
        raise AssayError(f"{program} failed ({said}). Run again when Slurm answers.")
    return done.stdout
