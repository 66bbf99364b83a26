"""Every node needs a CUDA kernel, or ONNX Runtime runs it on the CPU between two copies.

Arithmetic on shapes has kernels too, so only what is folded on loading is exempt.
"""

import json
import re
import subprocess
import sys

import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from assay.runtimes import interface

from cuda_kernels import KERNELS, OPSET, RELEASE, TYPES, VENDOR_SIGNATURES
from tiny import ROOT

LIST_KERNELS = """
import json
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

ort.preload_dlls()
kernels = [k for k in get_all_opkernel_def() if k.provider == "CUDAExecutionProvider"]
print(json.dumps([(k.domain, k.op_name, k.version_range, k.type_constraints) for k in kernels]))
"""


def signature(node, opset):
    """Its schema's version, and the type parameters of its inputs and of its outputs."""
    if node.domain:
        return 1, *(names.split() for names in VENDOR_SIGNATURES[node.op_type])
    schema = onnx.defs.get_schema(node.op_type, opset)

    def parameters(formals, actuals):  # the last may be variadic
        formals = [formals[min(n, len(formals) - 1)] for n in range(len(actuals))]
        # A kernel calls an input by its name if the schema fixes its type.
        return [formal.name if "(" in formal.type_str else formal.type_str for formal in formals]

    inputs, outputs = parameters(schema.inputs, node.input), parameters(schema.outputs, node.output)
    return schema.since_version, inputs, outputs


def output_types(node, opset, types):
    if node.domain:
        _, inputs, outputs = signature(node, opset)
        bound = {p: types[name] for p, name in zip(inputs, node.input, strict=False) if name}
        return {name: bound[p] for p, name in zip(outputs, node.output, strict=False) if name}
    given = {name: helper.make_tensor_type_proto(types[name], None) for name in node.input if name}
    schema = onnx.defs.get_schema(node.op_type, opset)
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, given)
    return {name: found.tensor_type.elem_type for name, found in inferred.items()}


def without_kernel(model):
    """The operators that lack one, each with the reason."""
    graph, missing = model.graph, set()
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    constants = {"", *types}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    for node in graph.node:
        is_folded = constants.issuperset(node.input)
        if not is_folded and (node.domain, node.op_type) not in KERNELS:
            # What follows may have no known types.
            return missing | {f"{node.op_type}: not in the table"}
        types |= output_types(node, opset, types)
        if is_folded:
            constants.update(node.output)
            continue
        first, last, allowed = KERNELS[node.domain, node.op_type]
        version, inputs, outputs = signature(node, opset)
        if not first <= version <= last:
            missing.add(f"{node.op_type}: version {version}")
        pairs = *zip(inputs, node.input, strict=False), *zip(outputs, node.output, strict=False)
        for parameter, name in pairs:
            if name and parameter in allowed:
                actual = TensorProto.DataType.Name(types[name]).lower()
                if actual not in allowed[parameter]:
                    missing.add(f"{node.op_type}: {parameter} is {actual}")
    return missing


def graph_of(builds, precision, activations="fp16", file=interface.MODEL):
    folder = builds.variant("onnxruntime", precision, activations=activations)
    return onnx.load(folder / file, load_external_data=False)


def test_the_table_is_of_the_release_that_cuda_jobs_get():
    assert f"onnxruntime=={RELEASE}\n" in (ROOT / "envs/constraints.txt").read_text()
    assert re.search(rf"onnxruntime-gpu\S*=={RELEASE}\b", (ROOT / "envs/cuda.yaml").read_text())


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("name", ["tied", "biased", "gemma2", "phi3", "glm"])
def test_every_node_has_a_cuda_kernel(builds_of, name, precision):
    for file in (interface.MODEL, interface.LAST_LOGITS_MODEL):
        model = graph_of(builds_of(name), precision, file=file)
        assert ("", OPSET) in [(entry.domain, entry.version) for entry in model.opset_import]
        assert not without_kernel(model), file


def test_fused_attention_has_none_for_fp32_activations(builds):
    assert without_kernel(graph_of(builds, "int4", "fp32")) == {
        "GroupQueryAttention: T is float",
        "GroupQueryAttention: T_CACHE is float",
    }


def test_an_unlisted_operator_is_reported(builds):
    model = graph_of(builds, "fp16")
    next(node for node in model.graph.node if node.op_type == "QuickGelu").op_type = "FastGelu"
    assert without_kernel(model) == {"FastGelu: not in the table"}


def test_a_version_outside_a_kernels_range_is_reported(builds):
    model = graph_of(builds, "fp16", file=interface.LAST_LOGITS_MODEL)
    next(entry for entry in model.opset_import if not entry.domain).version = 24
    assert "Unsqueeze: version 24" in without_kernel(model)


def tabulated(registry):
    table = {}
    for domain, operator, (first, last), constraints in registry:
        types = {p: {t for t in TYPES if f"tensor({t})" in own} for p, own in constraints.items()}
        is_ours = (domain, operator) in KERNELS and (domain or first <= OPSET <= last)
        if is_ours and all(types.values()):
            *_, merged = table.setdefault((domain, operator), (first, last, {}))
            for parameter, own in types.items():
                merged.setdefault(parameter, set()).update(own)
    return table


@pytest.mark.gpu
def test_the_table_is_the_providers_own():
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("this build of ONNX Runtime has no CUDA provider")
    # Listing starts every provider of the build, and crashes if one's libraries are missing.
    done = subprocess.run([sys.executable, "-c", LIST_KERNELS], capture_output=True, text=True)
    causes = "Failed to load library", "CUDA failure"
    if done.returncode and any(cause in done.stderr for cause in causes):
        pytest.skip("listing kernels needs a CUDA device, and TensorRT's libraries too")
    assert done.returncode == 0, done.stderr
    assert tabulated(json.loads(done.stdout.splitlines()[-1])) == KERNELS
