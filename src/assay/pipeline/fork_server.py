"""Start jobs without paying for their imports each time.

A server imports one set of libraries, computes nothing, and forks for each job. So a job still has
a process of its own, whose crash or memory affects no other.
"""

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

from assay.pipeline import Imports, worker
from assay.processes import python_running, spare_torch

_ARRAYS = ("numpy", "assay.checkpoint")
_TOKENIZER = (*_ARRAYS, "assay.sources.tokenizer")
_MODULES = {"arrays": _ARRAYS, "tokenizer": _TOKENIZER, "torch": (*_TOKENIZER, "assay.reference")}
# Libraries read these when they are imported. Snakemake sets the same for a command.
_THREADS = [f"{name}_NUM_THREADS" for name in ("OMP", "GOTO", "OPENBLAS", "MKL", "NUMEXPR")]

IS_SUPPORTED = sys.platform == "linux"  # macOS's system libraries do not survive a fork

_servers: dict[tuple[Imports, int], tuple["subprocess.Popen[bytes]", socket.socket]] = {}
_starting = threading.Lock()


def run(order_file: Path, imports: Imports, threads: int) -> bool:
    """Whether the job succeeded."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, _starting:
            server = _server(imports, threads)
            socket.send_fds(server, [os.fsencode(order_file)], [theirs.fileno()])
        with suppress(ConnectionError):
            return ours.recv(1) == b"+"
    return False


def stop() -> None:
    while _servers:
        process, connection = _servers.popitem()[1]
        connection.close()
        process.kill()
        process.wait()


def _server(imports: Imports, threads: int) -> socket.socket:
    known = _servers.get((imports, threads))
    if known is None or known[0].poll() is not None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                python_running(__name__, str(theirs.fileno()), str(imports)),
                stdin=subprocess.DEVNULL,
                env=os.environ | dict.fromkeys(_THREADS, str(threads)),
                pass_fds=[theirs.fileno()],
            )
        known = _servers[imports, threads] = process, ours
    return known[1]


def main(descriptor: str, imports: str) -> None:
    """Until the run closes the connection, or is killed."""
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if imports == "tokenizer":
        spare_torch()
    for module in _MODULES[imports]:
        with suppress(Exception):  # the job that needs it meets the same error, and has a log
            import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    connection = socket.socket(fileno=int(descriptor))
    while (request := socket.recv_fds(connection, 4096, 1))[0]:
        (answer,) = request[1]
        if os.fork() == 0:
            connection.close()
            _serve(os.fsdecode(request[0]), answer)
        os.close(answer)


def _serve(order_file: str, answer: int) -> NoReturn:
    """A job that fails, in whatever way, closes `answer` without a word."""
    try:
        os.set_inheritable(answer, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker.main(order_file)
        os.write(answer, b"+")
    finally:
        os._exit(0)
