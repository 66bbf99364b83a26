"""The CUDA provider's kernels for our operators, from the registry of onnxruntime-gpu 1.32.0.

Only the kernels for `OPSET` are here, and of their types only `TYPES`.
"""

RELEASE = "1.32.0"
OPSET = 23
VENDOR = "com.microsoft"
OPEN = 2**31 - 1  # the end of a range that has none

FLOATS = {"float", "float16"}
INDICES = {"int32", "int64"}
NUMBERS = FLOATS | INDICES
TYPES = NUMBERS | {"uint8", "bool"}

# (domain, operator): (first version, last version, types by parameter)
KERNELS = {
    ("", "Add"): (14, OPEN, {"T": NUMBERS | {"uint8"}}),
    ("", "And"): (7, OPEN, {"T": {"bool"}, "T1": {"bool"}}),
    ("", "Cast"): (23, 24, {"T1": TYPES, "T2": TYPES}),
    ("", "Concat"): (13, OPEN, {"T": TYPES}),
    ("", "Cos"): (22, OPEN, {"T": FLOATS}),
    ("", "CumSum"): (14, OPEN, {"T": NUMBERS, "T2": INDICES}),
    ("", "Equal"): (19, OPEN, {"T": NUMBERS | {"bool"}, "T1": {"bool"}}),
    ("", "Gather"): (13, OPEN, {"T": TYPES, "Tind": INDICES}),
    ("", "GatherND"): (13, OPEN, {"T": FLOATS | {"int64", "bool"}, "indices": {"int64"}}),
    ("", "Gelu"): (20, OPEN, {"T": FLOATS}),
    ("", "Greater"): (13, OPEN, {"T": NUMBERS, "T1": {"bool"}}),
    ("", "Less"): (13, OPEN, {"T": NUMBERS, "T1": {"bool"}}),
    ("", "MatMul"): (13, OPEN, {"T": FLOATS}),
    ("", "Max"): (13, OPEN, {"T": NUMBERS}),
    ("", "Min"): (13, OPEN, {"T": NUMBERS}),
    ("", "Mod"): (13, 27, {"T": NUMBERS}),
    ("", "Mul"): (14, OPEN, {"T": NUMBERS | {"uint8"}}),
    ("", "RMSNormalization"): (23, OPEN, {"T": FLOATS, "V": FLOATS}),
    ("", "Range"): (11, 26, {"T": INDICES | {"float"}}),
    ("", "ReduceMax"): (20, OPEN, {"T": NUMBERS | {"uint8"}}),
    ("", "ReduceSum"): (13, OPEN, {"T": NUMBERS}),
    ("", "Reshape"): (23, 24, {"T": TYPES, "shape": {"int64"}}),
    ("", "ScatterElements"): (18, OPEN, {"T": TYPES, "Tind": INDICES}),
    ("", "Shape"): (23, 24, {"T": TYPES, "T1": {"int64"}}),
    ("", "Sin"): (22, OPEN, {"T": FLOATS}),
    ("", "Slice"): (13, OPEN, {"T": TYPES, "Tind": INDICES}),
    ("", "Split"): (18, OPEN, {"T": TYPES}),
    ("", "Sub"): (14, OPEN, {"T": NUMBERS | {"uint8"}}),
    ("", "Tanh"): (13, OPEN, {"T": FLOATS}),
    ("", "Transpose"): (23, 24, {"T": TYPES}),
    ("", "Unsqueeze"): (23, 23, {"T": TYPES}),
    ("", "Where"): (16, OPEN, {"B": {"bool"}, "T": NUMBERS | {"uint8"}}),
    (VENDOR, "GatherBlockQuantized"): (1, OPEN, {"T1": {"uint8"}, "T2": FLOATS, "Tind": INDICES}),
    (VENDOR, "GroupQueryAttention"): (
        1,
        OPEN,
        {
            "T": {"float16"},
            "T_CACHE": {"float16", "uint8"},
            "T_KV_SCALE": {"float"},
            "M": {"int32"},
        },
    ),
    (VENDOR, "MatMulNBits"): (1, OPEN, {"T1": FLOATS, "T2": {"uint8"}, "T3": FLOATS | {"uint8"}}),
    (VENDOR, "QuickGelu"): (1, OPEN, {"T": FLOATS}),
    (VENDOR, "SkipSimplifiedLayerNormalization"): (1, OPEN, {"T": FLOATS}),
}

# The type parameters of inputs and of outputs, since the onnx package has no schemas for these.
VENDOR_SIGNATURES = {
    "GatherBlockQuantized": ("T1 Tind T2 T1", "T2"),
    "GroupQueryAttention": ("T T T T_CACHE T_CACHE M M T T", "T T_CACHE T_CACHE"),
    "MatMulNBits": ("T1 T2 T1 T3", "T1"),
    "QuickGelu": ("T", "T"),
    "SkipSimplifiedLayerNormalization": ("T T T T", "T U U T"),
}
