"""Graphs with the interfaces that other tools give, as ready-made variants of a tiny model."""

import runpy
import tempfile
from pathlib import Path
from unittest.mock import patch

import onnx_ir as ir
import torch

from assay.checkpoint import Checkpoint
from assay.config import Variant
from assay.runtimes import runtime_named
from assay.runtimes.onnx.build.bind import bind_weights
from assay.runtimes.onnx.build.graph import Builder, replace, save


def growing(builds, folder):
    """Standard operators, `position_ids` and a cache that is copied, as optimum's graphs have."""
    model = ir.load(builds.exported() / "model.onnx")
    bind_weights(model, Checkpoint(builds.source), folder / "weights.bin", fp16=False)
    save(model, folder / "decoder.onnx")
    return model


def shared(builds, folder):
    """GroupQueryAttention and every position's logits, as GenAI's builder gives by default."""
    model = ir.load(builds.optimized() / "model.onnx")
    bind_weights(model, Checkpoint(builds.source), folder / "weights.bin", fp16=False)
    save(model, folder / "decoder.onnx")
    return model


def _pruned(make):
    """With the last column's logits only, even where that is padding."""

    def write(builds, folder):
        model = make(builds, folder)
        build, logits = Builder(model.graph), model.graph.outputs[0]
        last = build.op("Gather", None, build.constant([-1]), axis=1)
        replace(logits, last)
        last.producer().replace_input_with(0, logits)
        last.shape, logits.shape = ir.Shape([last.shape[0], 1, last.shape[2]]), None
        save(model, folder / "decoder.onnx")

    return write


MAKERS = {
    "foreign-growing": growing,
    "foreign-growing-pruned": _pruned(growing),
    "foreign-shared": shared,
    "foreign-shared-pruned": _pruned(shared),
}


def genai_builder(builds, folder, precision, *options):
    from onnxruntime_genai.models import builder

    words = ["builder", "-i", builds.source, "-o", folder, "-c", folder / "cache", "-p", precision]
    words += ["-e", "cpu", "--extra_options", "hf_token=false", *options]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on more, its rotary table is sometimes off
    try:
        with patch("sys.argv", list(map(str, words))):
            runpy.run_path(builder.__file__, run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    return folder


def adopt(builds, path, output, runtime="onnxruntime", precision="fp32"):
    variant = Variant(runtime=runtime, precision=precision, path=str(path))
    runtime_named(runtime).build(variant, builds.inputs(variant), output)
    return output


def adopted(builds, maker):
    def write(output):
        with tempfile.TemporaryDirectory() as made:
            MAKERS[maker](builds, Path(made))
            adopt(builds, made, output)

    return builds.once(maker, write)
