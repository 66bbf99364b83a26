"""llama.cpp through its C interface, which spares it the Python wrapper's work per token."""

import ctypes
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llama_cpp as api
import numpy as np

from comparison.engines import Generated, Rows, Setup
from comparison.engines.gguf_file import tensor_names, write_gguf

_FILE = "model.gguf"


def build(source: Path, output: Path, kind: str, data: str | None = None) -> None:
    """`data` is an importance matrix: each projection's mean squared inputs."""
    output.mkdir(parents=True, exist_ok=True)
    floats = output / "f16.gguf"
    write_gguf(source, floats)
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    importance = dict(np.load(data)) if data else {}  # the library only points to these arrays
    if importance:
        names, pointer = tensor_names(source), ctypes.POINTER(ctypes.c_float)
        entries = [
            (f"{names.get_name(name)}.weight".encode(), values.ctypes.data_as(pointer), len(values))
            for name, values in importance.items()
        ]
        settings.imatrix = (api.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if api.llama_model_quantize(bytes(floats), bytes(output / _FILE), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not write {kind}")
    floats.unlink()


class Engine:
    def __init__(self, setup: Setup) -> None:
        api.llama_backend_init()
        path = bytes(setup.folder / _FILE)
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = setup.batch * setup.capacity
        settings.n_seq_max = setup.batch
        settings.n_threads = settings.n_threads_batch = setup.threads
        flash = "ENABLED" if setup.options["flash_attention"] else "DISABLED"
        settings.flash_attn_type = getattr(api, f"LLAMA_FLASH_ATTN_TYPE_{flash}")
        self._context = api.llama_init_from_model(model, settings)
        self._batch = api.llama_batch_init(settings.n_batch, 0, 1)
        features = api.llama_print_system_info().decode().replace(" = 1", "").split(":")[1]
        self.versions = {
            "llama-cpp-python": version("llama-cpp-python"),
            "built-with": ",".join(features.replace("|", " ").split()),
        }

    def generate(self, prompts: Rows, new_tokens: int) -> Generated:
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        start, length = time.perf_counter(), len(prompts[0])
        columns = [self._feed(prompts, 0, outputs=1).argmax(axis=1).tolist()]
        first = time.perf_counter()
        for position in range(length, length + new_tokens - 1):
            rows = [[token] for token in columns[-1]]
            columns.append(self._feed(rows, position, outputs=1).argmax(axis=1).tolist())
        end = time.perf_counter()
        return Generated(first - start, end - first, list(map(list, zip(*columns, strict=True))))

    def logits(self, row: list[int]) -> Any:
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        return self._feed([row], 0, outputs=len(row))

    def _feed(self, rows: Rows, position: int, outputs: int) -> Any:
        """The logits of each row's last `outputs` tokens."""
        batch, at = self._batch, 0
        for number, row in enumerate(rows):
            for column, token in enumerate(row):
                batch.token[at], batch.pos[at] = token, position + column
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
                batch.logits[at] = column >= len(row) - outputs
                at += 1
        batch.n_tokens = at
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        logits = api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows) * outputs, self._vocabulary))
