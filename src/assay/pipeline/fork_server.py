"""Start jobs without paying for their imports each time.

A server imports what its jobs need, computes nothing, and forks for each. So a job still has a
process of its own, whose crash or memory affects no other.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from assay.pipeline import Imports, Stage, worker
from assay.processes import python_running, spare_torch

# transformers imports these on first use, which would be in each job.
_TOKENIZER = ("transformers.tokenization_utils_tokenizers", "assay.sources.tokenizer")
_SHARED = {"tokenizer": _TOKENIZER, "torch": ("transformers.models.llama.modeling_llama",)}
# Libraries read these when they are imported. Snakemake sets the same for a command.
_THREADS = [f"{name}_NUM_THREADS" for name in ("OMP", "GOTO", "OPENBLAS", "MKL", "NUMEXPR")]

IS_SUPPORTED = sys.platform == "linux"  # macOS's system libraries do not survive a fork

_servers: dict[tuple[Imports, int, str], tuple["subprocess.Popen[bytes]", socket.socket]] = {}
_starting = threading.Lock()


def run(job: Stage, order_file: Path, threads: int, tmpdir: str) -> bool:
    """Whether the job succeeded."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, _starting:
            modules = [*_SHARED.get(str(job.imports), ()), *job.modules]
            request = json.dumps([str(order_file), modules]).encode()
            socket.send_fds(_server(job.imports, threads, tmpdir), [request], [theirs.fileno()])
        with suppress(ConnectionError):
            return ours.recv(1) == b"+"
    return False


def stop() -> None:
    while _servers:
        process, connection = _servers.popitem()[1]
        connection.close()
        process.kill()
        process.wait()


def _server(imports: Imports, threads: int, tmpdir: str) -> socket.socket:
    known = _servers.get((imports, threads, tmpdir))
    if known is None or known[0].poll() is not None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                python_running(__name__, str(theirs.fileno()), str(imports)),
                stdin=subprocess.DEVNULL,
                env=os.environ | dict.fromkeys(_THREADS, str(threads)) | {"TMPDIR": tmpdir},
                pass_fds=[theirs.fileno()],
            )
        known = _servers[imports, threads, tmpdir] = process, ours
    return known[1]


def main(descriptor: str, imports: str) -> None:
    """Until the run closes the connection, or is killed."""
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if imports == "tokenizer":
        spare_torch()
    connection = socket.socket(fileno=int(descriptor))
    while (request := socket.recv_fds(connection, 8192, 1))[0]:
        (order_file, modules), (answer,) = json.loads(request[0]), request[1]
        os.set_inheritable(answer, False)
        for module in modules:
            with suppress(Exception):  # the job meets the same error, and has a log
                import_module(module)
        if os.fork() == 0:
            connection.close()
            _serve(order_file, answer)
        os.close(answer)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _serve(order_file: str, answer: int) -> NoReturn:
    """A job that fails, in whatever way, closes `answer` without a word."""
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker.main(order_file)
        os.write(answer, b"+")
    finally:
        os._exit(0)
