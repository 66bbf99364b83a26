"""Run an OpenVINO variant. The cache is the request's state."""

from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from assay.artifact import read_manifest
from assay.errors import AssayError
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.kernels import count_kernels
from assay.runtimes.padding import Integers, LeftPaddedSession
from assay.session import Logits, Session, SessionSettings

_FIRST_KEPT = "first_kept"


class OpenVinoSession(LeftPaddedSession):
    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        super().__init__(settings)
        variant = read_manifest(folder)["settings"]
        self._activations: str = variant["activations"]
        core = ov.Core()
        model = core.read_model(folder / interface.MODEL)
        _slice_before_head(model)
        wanted = interface.TYPES[self._activations]
        properties = interface.runtime_options(variant["precision"], variant.get("group_size")) | {
            "INFERENCE_PRECISION_HINT": wanted,  # else bf16, on CPUs that have it
            "INFERENCE_NUM_THREADS": str(settings.threads),
            "PERFORMANCE_HINT": "LATENCY",
        }
        self._compiled = core.compile_model(model, settings.device.upper(), properties)
        if self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != wanted:
            raise AssayError(
                f"OpenVINO cannot compute in {self._activations} on this {settings.device}. "
                "Set activations: fp32 on the variant."
            )
        self._request = self._compiled.create_infer_request()

    def describe(self) -> dict[str, str]:
        group_size = self._compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")
        cache = self._compiled.get_property("KV_CACHE_PRECISION").get_type_name()
        return {
            "compute": "int8" if group_size else self._activations,
            "inference_precision": self._activations,
            "cache_precision": cache.replace("f", "fp"),
            "activation_group_size": str(group_size),
        }

    def kernels(self) -> dict[str, int]:
        return count_kernels(self._compiled)

    def _forward(self, tokens: Integers, mask: Integers, positions: Integers, keep: int) -> Logits:
        inputs = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": positions,
            "beam_idx": np.arange(len(tokens), dtype=np.int32),
            _FIRST_KEPT: np.array([-keep]),
        }
        return self._request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    def _clear_cache(self) -> None:
        self._request.reset_state()

    def _crop_cache(self, columns: int, cached: int) -> None:
        for state in self._request.query_state():
            state.state = ov.Tensor(np.ascontiguousarray(state.state.data[:, :, :columns]))


def _slice_before_head(model: ov.Model) -> None:
    """Add an input that says from which column on the output head runs.

    The stored model computes every position, as other loaders expect; OpenVINO GenAI makes this
    same cut when it loads one.
    """
    head = model.get_result().input_value(0).get_node()
    first = ops.parameter([1], ov.Type.i64, name=_FIRST_KEPT)
    first.output(0).set_names({_FIRST_KEPT})
    end, one = np.array([np.iinfo(np.int64).max]), np.array([1])
    kept = ops.slice(head.input_value(0), first, end, one, one)
    head.input(0).replace_source_output(kept.output(0))
    model.add_parameters([first])
    model.validate_nodes_and_infer_types()


def open_session(folder: Path, settings: SessionSettings) -> Session:
    return OpenVinoSession(folder, settings)
