"""Save a recipe's weights as a GPTQ checkpoint, for the tools that read those."""

import json
from pathlib import Path

from assay import __version__, artifact
from assay.errors import AssayError
from assay.model.architecture import read_json
from assay.model.checkpoint import Checkpoint, CheckpointWriter, Tensor
from assay.model.files import copy_companions
from assay.model.groups import dividing_group_size
from assay.model.packed import as_gptq
from assay.model.packing import IN_CONFIG, SETTINGS
from assay.weights import to_fp16


def write_gptq_checkpoint(source: Path, weights: Path, output: Path) -> None:
    """The format has no quantized embedding or head, so theirs are written out in fp16."""
    artifact.verify(weights)
    checkpoint, recipe = Checkpoint(weights), artifact.read_manifest(weights)["settings"]
    if recipe["method"] == "imported":
        raise AssayError("this model is a GPTQ or AWQ checkpoint already. Use its own files.")
    architecture, symmetric = checkpoint.architecture, recipe["symmetric"]
    group_size = dividing_group_size(architecture, recipe["group_size"])
    settings = {
        "quant_method": "gptq",
        # More loaders read the first format, but they disagree about a zero point of 0.
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
        "bits": recipe["bits"],
        "group_size": group_size,
        "sym": symmetric,
        "desc_act": False,
        "lm_head": False,
        "meta": {"quantizer": [f"llm-assay:{__version__}"]},
    }
    fields = artifact.origin(source) | {"settings": recipe}
    with artifact.create(output, "checkpoint", ("safetensors",), **fields) as (folder, _):
        copy_companions(source, folder)
        writer, rest = CheckpointWriter(folder, source), dict(architecture.shapes)
        for layer in architecture.layers:
            shard: dict[str, Tensor] = {}
            for linear in layer.linears:
                weight = checkpoint.quantized(linear.weight).regrouped(group_size)
                shard |= as_gptq(linear.name, weight, less_one=symmetric)
                del rest[linear.weight]
            writer.add_shard(shard)
        writer.add_shard({name: to_fp16(name, checkpoint.floats(name)) for name in rest})
        writer.close()
        config = read_json(source / "config.json") | {IN_CONFIG: settings}
        config |= dict.fromkeys(("dtype", "torch_dtype"), "float16")
        for name, content in (("config.json", config), (SETTINGS, settings)):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")
