"""Starting a worker in its engine's environment, and talking to it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from assay.measure.machine import usable_cores
from comparison.entries import ENVIRONMENTS, PEER_ARTIFACTS, Entry

INTERPRETER = "environments/{environment}.txt"  # holds the path of its Python
WITHOUT_AVX512 = "without_avx512.so"


def needs(engine: str) -> list[str]:
    environment = ENVIRONMENTS.get(engine)
    return [INTERPRETER.format(environment=environment)] if environment else []


def _command(action: str, engine: str, **arguments: Any) -> list[str]:
    python = next((Path(path).read_text().strip() for path in needs(engine)), sys.executable)
    return [python, "-P", "-m", "comparison.worker", action, engine, json.dumps(arguments)]


def _held_to_avx2(engine: str) -> dict[str, str]:
    """llama.cpp does not choose at run time, so it gets kernels that were compiled for AVX2."""
    libraries = [Path(WITHOUT_AVX512).resolve()]
    if engine == "llama":
        environment = Path(Path(needs(engine)[0]).read_text().strip()).parents[1]
        libraries.append(environment / "avx2" / "libggml-cpu.so")
        (own,) = environment.glob("lib/*/site-packages/llama_cpp/lib")
        return {"LD_PRELOAD": ":".join(map(str, libraries)), "LD_LIBRARY_PATH": str(own)}
    return {"LD_PRELOAD": str(libraries[0])}


def worker_environment(**extra: str) -> dict[str, str]:
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    return os.environ | quiet | {"PYTHONPATH": str(Path(__file__).parent.parent)} | extra


def build_peer(name: str, source: Path, output: Path, log: Path, data: str | None = None) -> None:
    """`data` is the file that the peer calibrates on, if it does."""
    engine, options = PEER_ARTIFACTS[name]
    options = options | ({"data": data} if data else {})
    command = _command("build", engine, source=str(source), output=str(output), options=options)
    with log.open("w") as file:
        subprocess.run(command, env=worker_environment(), stdout=file, stderr=file, check=True)


class Worker:
    """It is suspended between requests, so that its threads cannot spin on another's time."""

    def __init__(
        self, entry: Entry, folder: Path, shape: tuple[int, int], log: Path, avx2: bool = False
    ) -> None:
        """`shape` is the batch, and the most tokens in a row."""
        self.name, self._log, threads = entry.name, log.open("a"), usable_cores()
        setup = {
            "threads": threads,
            "batch": shape[0],
            "capacity": shape[1],
            "options": entry.options,
        }
        extra = _held_to_avx2(entry.engine) if avx2 else {}
        self._process = subprocess.Popen(
            _command("serve", entry.engine, folder=str(folder), **setup),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=worker_environment(OMP_NUM_THREADS=str(threads), OPENBLAS_NUM_THREADS="1", **extra),
            text=True,
        )

    def ask(self, **request: Any) -> dict[str, Any]:
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # it was killed, which the next lines report
            print(json.dumps(request), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"{self.name} ended with {process.wait()}. See {self._log.name}.")
        process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
