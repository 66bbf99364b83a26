"""A runtime from outside the package: floats in one file, which transformers runs uncached."""

from importlib import import_module
from typing import Literal

from assay.config import Limits, Variant
from assay.config.base import Several
from assay.config.settings import Sweep
from assay.runtimes import Runtime

WEIGHTS = "model.safetensors"


class ToySweep(Sweep):
    attention: Several[Literal["eager", "sdpa"]] | None = None


class ToyVariant(Variant):
    type: Literal["float32", "float64"] = "float32"
    settings: ToySweep = ToySweep()


class Toy(Runtime):
    variant = ToyVariant
    precisions = ("fp32", "int8")
    limits = {"int8": Limits(path_kl=1e-8)}  # noqa: RUF012
    libraries = ("torch",)
    session_imports = "torch"

    def build(self, variant, inputs, output):
        from safetensors.numpy import save_file

        from assay.checkpoint import Checkpoint
        from assay.runtimes.folder import variant_folder

        weights = Checkpoint(inputs.weights or inputs.source)
        floats = {
            name: weights.floats(name).astype(variant.type) for name in weights.outline.shapes
        }
        with variant_folder(variant, inputs, output) as folder:
            save_file(floats, folder.path / WEIGHTS)
            folder.model_files = [WEIGHTS]

    def import_session(self):
        import_module("transformers")

    def open_session(self, folder, settings):
        import numpy as np
        import torch
        from transformers import AutoModelForCausalLM

        from assay.session import Session

        attention = settings.chosen.attention or "eager"
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", attn_implementation=attention
        )

        class ToySession(Session):
            held = ()

            def describe(self):
                return {"compute": "fp32", "attention": attention}

            @torch.inference_mode()
            def _run(self, rows, past, all_positions):
                self.held = [
                    [*(self.held[n][: past[n]] if past[n] else ()), *row]
                    for n, row in enumerate(rows)
                ]
                width = max(map(len, rows)) if all_positions else 1
                logits = np.zeros((len(rows), width, model.config.vocab_size), np.float32)
                for n, row in enumerate(rows):
                    new = len(row) if all_positions else 1
                    logits[n, :new] = model(torch.tensor([self.held[n]])).logits[0, -new:]
                return logits

            def _unpad(self, logits, length):
                return logits[:length]

        return ToySession(settings)
