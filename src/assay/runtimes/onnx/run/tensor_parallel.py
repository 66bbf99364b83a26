"""Run a tensor-parallel variant: a process per rank, each on its own GPU, all fed the same rows.

ONNX Runtime keeps one NCCL communicator in a process. This one holds no shard, so that it can end
the others if one dies while they wait for it.
"""

import os
import socket
import subprocess
import time
import weakref
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import onnxruntime as ort

from assay.config.devices import index_of, kind_of
from assay.errors import AssayError, describe
from assay.processes import python_running
from assay.runtimes.onnx.run.shared_cache import DeviceSession
from assay.session import Logits, Rows, Session, SessionSettings


def require_nccl() -> None:
    if not ort.has_collective_ops():
        raise AssayError(
            "tensor_parallel needs an ONNX Runtime that was built with NCCL, and no published "
            "wheel is. Build one with --use_cuda --enable_nccl, or ask only for the variant's "
            "folder, which holds the shards."
        )


class TensorParallelSession(Session):
    def __init__(self, folder: Path, settings: SessionSettings, ranks: int) -> None:
        super().__init__(settings)
        require_nccl()
        if settings.profile:
            raise AssayError("ranks cannot be profiled. Profile a variant without tensor_parallel.")
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"RANK0_IP": "127.0.0.1", "RANK0_PORT": str(free.getsockname()[1])}
        self._links: list[Connection] = []
        self._children: list[subprocess.Popen[bytes]] = []
        self._end = weakref.finalize(self, _end, self._children)
        kind, first = kind_of(settings.device), index_of(settings.device)
        for rank in range(ranks):
            own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
            link = self._start(meeting | own)
            device = kind if kind == "cpu" else f"{kind}:{first + rank}"
            link.send((folder, replace(settings, device=device), rank, ranks))
        self.processes = [child.pid for child in self._children]
        self._described: dict[str, str] = self._replies() | {"tensor_parallel": str(ranks)}

    def describe(self) -> dict[str, str]:
        return self._described

    def _run(self, rows: Rows, past: list[int], all_positions: bool) -> Logits:
        start = time.perf_counter()
        try:
            for link in self._links:
                link.send((rows, past, all_positions))
        except OSError:
            raise self._failure("a rank has ended") from None
        logits = self._replies()
        self._count_call(start)
        return logits

    def _unpad(self, logits: Logits, length: int) -> Logits:
        return logits[:length]

    def _start(self, variables: dict[str, str]) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            command = python_running(__name__, str(theirs.fileno()))
            keys: dict[str, Any] = {"env": os.environ | variables, "pass_fds": [theirs.fileno()]}
            # Ctrl-C at the terminal is for this process alone.
            self._children.append(subprocess.Popen(command, process_group=0, **keys))
        self._links.append(ours)
        return ours

    def _replies(self) -> Any:
        """Rank 0's, once every rank has given one."""
        replies: dict[Any, Any] = {}
        while waiting := [link for link in self._links if link not in replies]:
            for link in wait(waiting):
                assert isinstance(link, Connection)
                try:
                    replies[link] = link.recv()
                except (EOFError, OSError):
                    replies[link] = "it crashed"
                if isinstance(replies[link], str):
                    raise self._failure(f"rank {self._links.index(link)}: {replies[link]}")
        return replies[self._links[0]]

    def _failure(self, cause: str) -> AssayError:
        self._end()
        return AssayError(f"{cause.rstrip('.')}. The other ranks were stopped.")


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
        child.wait()


def main(descriptor: str) -> None:
    link = Connection(int(descriptor))
    try:
        folder, settings, rank, ranks = link.recv()
        session = DeviceSession(folder, settings, rank, ranks)
        link.send(session.describe())
        while True:
            logits = session._run(*link.recv())
            link.send(None if rank else logits)
    except EOFError:
        return
    except Exception as error:
        link.send(describe(error))
