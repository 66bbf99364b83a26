"""The file names and run-time settings of an OpenVINO variant."""

MODEL = "openvino_model.xml"
DATA = "openvino_model.bin"
TOKENIZER = "openvino_tokenizer.xml"
DETOKENIZER = "openvino_detokenizer.xml"

TYPES = {"fp32": "f32", "fp16": "f16"}  # our names for activations, and OpenVINO's


def runtime_options(precision: str, group_size: int | None) -> dict[str, str]:
    """Settings that change the numbers. They are stored in the model, for every loader.

    Left alone, OpenVINO would keep the cache in int8 and round activations at every precision.
    """
    return {
        "KV_CACHE_PRECISION": "f32" if precision == "fp32" else "f16",
        # It is silently ignored if it is larger than the weights' groups.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(min(group_size or 0, 32)),
    }
