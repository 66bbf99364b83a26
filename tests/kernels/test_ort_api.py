"""`kernels/ort_api.h` against ONNX Runtime's own header, which no wheel has."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from compiling import SOURCES, ZIG

HEADER = Path(os.environ.get("ASSAY_TEST_ORT_HEADER", ""))
OURS = (SOURCES / "ort_api.h").read_text()
FIELDS = re.findall(r"(\w+)(?:\)\(.*\))?;", OURS.partition("struct CustomOp {")[2])
CHECKS = """
#include "ort_api.h"
#define CHECK(index, name, ...) static_assert(offsetof(OrtApi, name) == index * sizeof(void *));
ASSAY_ORT_ENTRIES(CHECK)
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ort::ApiBase, GetApi));
static_assert(ort::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ort::kRequired == INPUT_OUTPUT_REQUIRED);
static_assert(ort::kFloat == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(ort::kUint8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(ort::kInt64 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(ort::kFloat16 == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
""" + "".join(
    f"static_assert(offsetof(OrtCustomOp, {name}) == offsetof(ort::CustomOp, {name}));\n"
    for name in FIELDS
)

pytestmark = pytest.mark.skipif(
    not HEADER.is_file(), reason="ASSAY_TEST_ORT_HEADER does not name onnxruntime_c_api.h"
)


def errors(ours, folder):
    (folder / "ort_api.h").write_text(ours)
    (source := folder / "checks.cpp").write_text(f'#include "{HEADER.resolve()}"\n{CHECKS}')
    command = [*ZIG, "c++", "-std=c++20", "-c", source, "-o", folder / "checks.o"]
    return subprocess.run(command, capture_output=True, text=True).stderr.count("error:")


def test_every_entry_is_where_the_header_has_it(tmp_path):
    assert (len(FIELDS), errors(OURS, tmp_path)) == (22, 0)


@pytest.mark.parametrize(
    ("right", "wrong"), [("X(274,", "X(273,"), ("*KernelCompute;", "*KernelCompute[2];")]
)
def test_a_misplaced_entry_is_noticed(tmp_path, right, wrong):
    assert errors(OURS.replace(right, wrong), tmp_path) > 0
