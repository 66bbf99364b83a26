"""The file names and run-time settings of an OpenVINO variant."""

import math

MODEL = "openvino_model.xml"
DATA = "openvino_model.bin"
TOKENIZER = "openvino_tokenizer.xml"
DETOKENIZER = "openvino_detokenizer.xml"

# Our names for precisions, and OpenVINO's.
TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "u8", "int4": "u4"}


def runtime_options(precision: str, group_size: int | None) -> dict[str, str]:
    """Settings that change the numbers. They are stored in the model, for every loader.

    Left alone, OpenVINO would keep the cache in int8 and round activations at every precision.
    """
    # It is silently ignored unless it divides the weights' groups. Larger is faster, and beside
    # what int4 weights lose, the coarser rounding does not show.
    largest = {"int4": 128, "int8": 32}.get(precision, 0)
    return {
        "KV_CACHE_PRECISION": "f32" if precision == "fp32" else "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(largest and math.gcd(group_size or 0, largest)),
    }
