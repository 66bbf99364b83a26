"""The oracle's logits on the parity text: transformers' own layers, in fp32."""

import shutil
from pathlib import Path

import numpy as np
import torch

from assay import artifact
from assay.errors import AssayError
from assay.model.checkpoint import Checkpoint
from assay.model.streaming import StreamedModel
from assay.progress import note, track
from assay.stages.tokens import LOGITS, TOKENS, read_tokens


def write_reference(source: Path, texts: Path, output: Path) -> None:
    checkpoint, tokens = Checkpoint(source), read_tokens(texts)
    model = StreamedModel(checkpoint)
    hidden = model.embed(torch.from_numpy(tokens))
    for index in track(range(len(checkpoint.architecture.layers)), "layers"):
        with model.layer(index):
            model.advance(index, hidden)

    note("output head")
    fields = artifact.origin(source) | {"settings": artifact.read_manifest(texts)["settings"]}
    with artifact.create(output, "reference", ("torch", "transformers"), **fields) as (folder, _):
        shutil.copyfile(texts / TOKENS, folder / TOKENS)
        shape = (*tokens.shape, checkpoint.architecture.vocabulary)
        with (folder / LOGITS).open("wb") as file:
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for logits in model.head(hidden):
                if not logits.isfinite().all():
                    raise AssayError("the model's own logits are not finite. Check its weights.")
                file.write(logits.contiguous().numpy().data)
