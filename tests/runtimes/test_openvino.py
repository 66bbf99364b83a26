import mmap
import shutil

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from assay.config import Variant
from assay.runtimes.openvino.build import constants, write_variant
from assay.runtimes.openvino.graph import DATA
from assay.runtimes.openvino.run.compiler import rounds_activations

from builds import load
from tiny import MODELS


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("precision", "read_as"), [("fp32", "f32"), ("fp16", "f16"), ("int8", "u8"), ("int4", "u4")]
)
@pytest.mark.parametrize("paged", [True, False])
def test_the_compiled_model_runs_fused_kernels(builds_of, name, precision, read_as, paged):
    kernels = load(builds_of(name).variant("openvino", precision), paged_attention=paged).kernels()
    matmuls = {kind: n for kind, n in kernels.items() if kind.startswith(("Fully", "MatMul"))}
    assert matmuls == {f"FullyConnected[{read_as}]": 11}
    assert kernels["PagedAttention" if paged else "ScaledDotProductAttention[cache]"] == 2
    assert (kernels["RoPE"], kernels["RMS"]) == (4, 5)


def test_the_kernel_counts_show_a_missed_fusion(builds, tmp_path):
    sound = builds.variant("openvino", "int4")
    model = ov.Core().read_model(sound / "openvino_model.xml")
    attention = next(n for n in model.get_ops() if n.get_type_name() == "ScaledDotProductAttention")
    clamped = ops.clamp(attention.input_value(1), np.float32(-1e4), np.float32(1e4))
    attention.input(1).replace_source_output(clamped.output(0))
    folder = shutil.copytree(sound, tmp_path / "unfused")
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    assert load(folder, paged_attention=False).kernels()["ScaledDotProductAttention[cache]"] == 1


@pytest.mark.parametrize(
    ("precision", "compute", "cache", "group"),
    [("fp32", "fp32", "fp32", "0"), ("fp16", "fp32", "fp16", "0"), ("int4", "int8", "fp16", "32")],
)
def test_no_precision_is_left_to_the_plugin(builds, precision, compute, cache, group):
    described = load(builds.variant("openvino", precision)).describe()
    keys = ("compute", "inference_precision", "cache_precision", "activation_group_size")
    if not rounds_activations():
        compute, group = "fp32", "0"
    assert [described[key] for key in keys] == [compute, "fp32", cache, group]


@pytest.mark.usefixtures("as_if_vnni")
@pytest.mark.parametrize(("name", "group"), [("tied", "64"), ("ungrouped", "16")])
def test_activations_are_rounded_in_groups_that_divide_every_layer(builds_of, name, group):
    folder = builds_of(name).variant("openvino", "int4", group_size=128)
    assert load(folder).describe()["activation_group_size"] == group


def test_fp16_activations_are_used_or_refused(builds):
    from assay.errors import AssayError

    folder = builds.variant("openvino", "fp16", activations="fp16")
    if "FP16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        assert load(folder).describe()["compute"] == "fp16"
    else:
        with pytest.raises(AssayError, match="cannot compute in fp16"):
            load(folder)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
def test_constants_that_wait_on_disk_give_the_same_files(builds, tmp_path, monkeypatch, precision):
    variant = Variant(runtime="openvino", precision=precision)
    in_memory = builds.variant("openvino", precision)
    monkeypatch.setattr(constants, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(constants, "_SEGMENT_BYTES", mmap.ALLOCATIONGRANULARITY * 8)
    write_variant(variant, builds.inputs(variant), folder := tmp_path / "variant")
    assert {path.name for path in folder.iterdir()} == {path.name for path in in_memory.iterdir()}
    assert (folder / DATA).read_bytes() == (in_memory / DATA).read_bytes()
