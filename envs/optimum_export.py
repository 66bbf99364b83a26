"""Export a model with optimum: RUNTIME PRECISION SOURCE OUTPUT.

It runs in optimum's environment, where the `assay` package is not installed.
"""

import json
import os
import sys
import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_OFFLINE="1")

_TASK = "text-generation-with-past"


def export_onnx(precision: str, source: Path, output: Path) -> str:
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as scratch:
        _link_for_transformers_4(source, Path(scratch))
        main_export(scratch, output, _TASK, dtype=precision, do_validation=False)
    return "optimum-onnx"


def _link_for_transformers_4(source: Path, folder: Path) -> None:
    """It would ignore the keys that transformers 5 writes, and rotate with a default base."""
    for path in source.glob("*.safetensors*"):
        (folder / path.name).symlink_to(path.resolve())
    config = json.loads((source / "config.json").read_bytes())
    if rope := config.pop("rope_parameters", None):
        config["rope_theta"] = rope.pop("rope_theta", config.get("rope_theta", 10000.0))
        if rope.get("rope_type", "default") != "default" and not config.get("rope_scaling"):
            config["rope_scaling"] = rope
    (folder / "config.json").write_text(json.dumps(config))


def export_openvino(precision: str, source: Path, output: Path) -> str:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        str(source),
        output,
        _TASK,
        ov_config=OVConfig(dtype=precision),  # without it, a large model would become int8
        convert_tokenizer=True,
        # Else a 16-bit checkpoint stays in 16 bits, whatever the precision.
        model_loading_kwargs={"torch_dtype": "float32"},
    )
    return "optimum-intel"


def main(runtime: str, precision: str, source: str, output: str) -> None:
    export = export_onnx if runtime == "onnxruntime" else export_openvino
    exporter = export(precision, Path(source), Path(output))
    versions = (f"{name}={version(name)}" for name in (exporter, "transformers", "torch"))
    Path(output, "made_by.txt").write_text(" ".join(versions) + "\n")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        traceback.print_exc()
        # The line that the report takes its reason from.
        sys.exit(f"FAILED: optimum: {type(error).__name__}: {' '.join(str(error).split())}")
