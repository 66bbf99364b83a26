"""A traced model's portable ONNX graph and a checkpoint → a stateful OpenVINO model."""

from pathlib import Path

import openvino as ov
from openvino import opset13 as ops

from assay.checkpoint import Checkpoint
from assay.errors import AssayError
from assay.runtimes.openvino.build.constants import Matrix, Spool
from assay.runtimes.openvino.graph import dimensions, floats, parameter, read_state, shared_core

_KEPT = ("input_ids", "attention_mask", "position_ids")


def convert_model(graph: Path, checkpoint: Checkpoint, spool: Spool, fp16: bool) -> ov.Model:
    try:
        traced = shared_core().read_model(graph)
    except (RuntimeError, ov.frontend.OpConversionFailure, ov.frontend.GeneralFailure) as error:
        raise AssayError(
            f"OpenVINO cannot convert the traced graph ({str(error).strip()[-300:]}). "
            "Use onnxruntime for this model."
        ) from None
    outline = checkpoint.outline
    inputs = {name: port for port in traced.inputs for name in port.names}
    outputs = {n: port.get_node().input(0) for port in traced.outputs for n in port.names}
    matrices = {matrix.weight for matrix in outline.matrices}
    for name in filter(inputs.__contains__, outline.shapes):
        if name in matrices:
            _bind(inputs[name], Matrix(name, checkpoint.matrix(name), spool, fp16))
        else:
            _redirect(inputs[name], floats(checkpoint.floats(name)))

    beams, assignments = parameter("beam_idx", [-1], ov.Type.i32), []
    batch = dimensions(inputs["input_ids"], [0])
    growing = {key: (heads, -1, width) for key, (heads, width) in outline.caches.items()}
    for (layer, part), shape in (growing | outline.states).items():
        past, variable = read_state(layer, part, shape, batch, beams)
        _redirect(inputs[f"past_key_values.{layer}.{part}"], past)
        present = outputs[f"present.{layer}.{part}"].get_source_output()
        assignments.append(ops.assign(present.get_node(), variable))
    logits = outputs["logits"].get_source_output()
    logits.set_names({"logits"})
    parameters = [inputs[name].get_node() for name in _KEPT if name in inputs]
    return ov.Model([ops.result(logits)], assignments, [*parameters, beams], outline.model_type)


def _bind(weight: ov.Output, matrix: Matrix) -> None:
    for user in (entry.get_node() for entry in weight.get_target_inputs()):
        if user.get_type_name() == "Gather":
            _redirect(user.output(0), matrix.rows(user.input_value(1)))
        elif user.get_type_name() == "Transpose":
            for entry in user.output(0).get_target_inputs():
                if (product := entry.get_node()).get_type_name() == "MatMul" and entry.get_index():
                    _redirect(product.output(0), matrix.product(product.input_value(0)))
    _redirect(weight, matrix.whole())  # for any other use


def _redirect(old: ov.Output, new: ov.Node) -> None:
    for entry in old.get_target_inputs():
        entry.replace_source_output(new.output(0))
