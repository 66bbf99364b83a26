"""What another tool's OpenVINO model takes and gives."""

from pathlib import Path

import openvino as ov

from assay.errors import AssayError
from assay.model.architecture import Architecture
from assay.runtimes.foreign import Foreign, check_sizes
from assay.runtimes.openvino import interface

_PRECISIONS = {theirs: ours for ours, theirs in interface.TYPES.items()}
_PRECISIONS |= {"i8": "int8", "i4": "int4"}
_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


def inspect_graph(path: Path, architecture: Architecture) -> Foreign:
    try:
        model = ov.Core().read_model(path)
    except RuntimeError:
        raise AssayError(
            f"OpenVINO cannot read {path} with {path.with_suffix('.bin').name}. "
            "Export or copy both again."
        ) from None
    if not model.get_variables():
        raise AssayError(
            f"{path} keeps no cache as its state. Export it without --disable-stateful."
        )
    for port in model.inputs:
        if not port.names & _INPUTS:
            raise AssayError(
                f"{path} needs the input {port.any_name}, which llm-assay cannot give. "
                "Use a plain decoder that was made from this model."
            )
    last = list(model.outputs[0].partial_shape)[-1]
    vocabulary = last.get_length() if last.is_static else None
    check_sizes(path, architecture, vocabulary=vocabulary, layers=len(model.get_variables()) // 2)
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    matrices = [node for node in constants if len(node.shape) > 1 and min(node.shape) > 1]
    types = {node.get_element_type().get_type_name() for node in matrices}
    return Foreign(
        files={path.name: 0, path.with_suffix(".bin").name: 0},
        precisions={_PRECISIONS[name] for name in types if name in _PRECISIONS},
        graph={"file": path.name},
    )
