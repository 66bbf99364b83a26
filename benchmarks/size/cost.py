"""The time and the memory that a command takes, with all of its processes together."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from comparison.process import worker_environment

_SAMPLE_EVERY_S = 0.05
_RESERVE_BYTES = 400_000_000  # below this, the kernel would soon kill a process of its own choice


@dataclass(frozen=True)
class Cost:
    seconds: float
    anonymous_mb: float  # each is a peak of its own
    mapped_mb: float  # resident pages of files, which the kernel can drop
    resident_mb: float
    ran_out: bool  # of memory, and was stopped


def cost_of(command: list[str], folder: Path, log: Path) -> Cost:
    start, peaks, ran_out = time.perf_counter(), [0, 0, 0], False
    with log.open("a") as file:
        process = psutil.Popen(
            command, cwd=folder, env=worker_environment(), stdout=file, stderr=file
        )
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            held = [member.memory_info() for member in family]
            resident, mapped = sum(one.rss for one in held), sum(one.shared for one in held)
            peaks = list(map(max, peaks, (resident - mapped, mapped, resident)))
            if psutil.virtual_memory().available < _RESERVE_BYTES:
                ran_out = True
                for member in family:
                    member.kill()
        time.sleep(_SAMPLE_EVERY_S)
    if process.returncode and not ran_out:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, *(peak / 1e6 for peak in peaks), ran_out)
