"""What another tool's OpenVINO model takes and gives."""

import math
import re
from collections import Counter
from pathlib import Path

from assay.config.text import without_folders
from assay.errors import AssayError
from assay.model.outline import Outline
from assay.runtimes.foreign import Foreign, check_sizes
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.graph import shared_core

_PRECISIONS = {theirs: ours for ours, theirs in interface.TYPES.items()}
_PRECISIONS |= {"i8": "int8", "i4": "int4"}
_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


def inspect_graph(path: Path, outline: Outline) -> Foreign:
    try:
        model = shared_core().read_model(path)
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
    check_sizes(path, outline, vocabulary=vocabulary, layers=len(model.get_variables()) // 2)
    weights: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and len(node.shape) > 1:
            kind = node.get_element_type().get_type_name()
            weights[_PRECISIONS.get(kind, kind)] += math.prod(node.shape)
    return Foreign(
        files={path.name: 0, path.with_suffix(".bin").name: 0},
        weights=weights,
        graph={"file": path.name},
    )


def forget_folders(path: Path) -> None:
    """Tools note their arguments in the model's `rt_info`, which follows its edges."""
    graph, end, notes = path.read_bytes().rpartition(b"</edges>")
    text = notes.decode(errors="surrogateescape")
    text = re.sub(r'(?<=\bvalue=)"[^"]*"', lambda found: without_folders(found[0]), text)
    path.write_bytes(graph + end + text.encode(errors="surrogateescape"))
