"""One engine in a process of its own. It builds an artifact, or answers requests line by line."""

import gc
import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from comparison.engines import Setup


def serve(module: Any, folder: str, **setup: Any) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    engine = module.Engine(Setup(Path(folder), **setup))
    for request in map(json.loads, sys.stdin):
        if "prompts" in request:
            gc.collect()
            answer = asdict(engine.generate(request["prompts"], request["new_tokens"]))
        else:
            np.save(request["to"], np.asarray(engine.logits(request["row"]), np.float32))
            answer = {}
        answer |= {"versions": engine.versions, "peak_memory_mb": _peak_memory_mb()}
        answer["load_s"] = getattr(engine, "load_s", None)
        print(json.dumps(answer), file=answers, flush=True)


def _peak_memory_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main(action: str, engine: str, encoded: str) -> None:
    module, arguments = import_module(f"comparison.engines.{engine}"), json.loads(encoded)
    if action == "serve":
        serve(module, **arguments)
    else:
        module.build(Path(arguments["source"]), Path(arguments["output"]), **arguments["options"])


if __name__ == "__main__":
    main(*sys.argv[1:])
