"""One run to a folder, and the way back after a kill.

Snakemake's lock is a file, which outlives a killed run, as its jobs may. The kernel's lock does
not, so whoever gets that one knows that the rest is left over.
"""

import atexit
import fcntl
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from assay.errors import AssayError
from assay.pipeline import slurm

_LOCK, _THEIRS = Path(".snakemake/run.lock"), Path(".snakemake/locks")
_MARK = "ASSAY_RUN"  # in the environment of every process that a run starts
_PATIENCE_S = 120


def lock_folder() -> None:
    """Until this process ends. The file names it, and is emptied unless it is killed."""
    _LOCK.parent.mkdir(exist_ok=True)
    file, host = _LOCK.open("a+", encoding="utf-8"), socket.gethostname()
    file.seek(0)
    last_host, _, last_process = file.read().partition(" ")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AssayError(
            f"another run is working in this folder (process {last_process} on {last_host}). "
            "Wait for it, or stop it."
        ) from None
    except OSError:  # a file system without such locks, where Snakemake's own has to do
        file.close()
        return
    if last_host != host and any(_THEIRS.glob("*")):
        # A shared file system may keep each host's kernel locks to itself.
        owner = f"a run on {last_host}" if last_host else "another workflow"
        raise AssayError(
            f"{owner} has this folder, or was killed. Wait for it or resume it, or if you are "
            "sure that it has ended, run once with --unlock."
        )
    if last_host:
        print("The last run was killed. Stopping its jobs, and going on.", file=sys.stderr)
        _stop_submitted_jobs()
        _stop_local_jobs()
        for left in _THEIRS.glob("*"):
            left.unlink()
    file.truncate(0)
    file.write(f"{host} {os.getpid()}")
    file.flush()
    os.environ[_MARK] = str(Path.cwd())
    atexit.register(_release, file, _THEIRS.absolute())


def _release(file: IO[str], theirs: Path) -> None:
    with suppress(OSError), file:
        if not any(theirs.glob("*")):
            file.truncate(0)


def _stop_local_jobs() -> None:
    own = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    deadline = time.monotonic() + _PATIENCE_S
    while left := [
        process
        for process in psutil.process_iter(["environ"])
        if process.pid not in own and (process.info["environ"] or {}).get(_MARK) == str(Path.cwd())
    ]:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        _wait(deadline, f"process {left[0].pid}")


def _stop_submitted_jobs() -> None:
    """Snakemake would submit each a second time."""
    deadline = time.monotonic() + _PATIENCE_S
    while left := slurm.own_jobs():
        slurm.cancel(left)
        _wait(deadline, f"Slurm's job {left[0]}")


def _wait(deadline: float, what: str) -> None:
    if time.monotonic() > deadline:
        raise AssayError(
            f"{what} is left from a killed run, and does not end. Run again when it has."
        )
    time.sleep(0.5)
