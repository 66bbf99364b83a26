"""What becomes of a killed run's Slurm jobs, with stand-ins for Slurm's commands."""

import atexit
import os
import socket
from pathlib import Path

import pytest

from assay.errors import AssayError
from assay.pipeline.lock import lock_folder


@pytest.fixture
def killed(tmp_path, monkeypatch):
    def on(host, squeue):
        Path(".snakemake/slurm_logs").mkdir(parents=True)
        Path(".snakemake/run.lock").write_text(f"{host} 123")
        for name, script in {"squeue": squeue, "scancel": 'echo "$@" >cancelled'}.items():
            Path(name).write_text(f"#!/bin/sh\n{script}\n")
            Path(name).chmod(0o755)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ASSAY_RUN", "")
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    return on


@pytest.mark.parametrize("host", [socket.gethostname(), "another-host"], ids=["here", "unlocked"])
def test_its_own_jobs_are_cancelled(killed, host):
    killed(host, f'test -e cancelled || printf "7|rule_a|{Path.cwd()}\\n8|mine|{Path.cwd()}\\n"')
    lock_folder()
    assert Path("cancelled").read_text() == "7\n"


def test_nothing_runs_while_slurm_cannot_say_what_is_left(killed):
    killed(host := socket.gethostname(), "echo Socket timed out >&2; exit 1")
    with pytest.raises(AssayError, match=r"may have left jobs. squeue failed \(Socket timed out"):
        lock_folder()
    assert Path(".snakemake/run.lock").read_text() == f"{host} 123"
