"""Open an OpenVINO variant with the kind of attention that its settings ask for."""

from pathlib import Path

from assay.errors import AssayError
from assay.model.architecture import Architecture
from assay.model.outline import Outline
from assay.model.traced import read_outline
from assay.runtimes.openvino.compiler import Compiler
from assay.runtimes.openvino.paged import PagedSession
from assay.runtimes.openvino.rotation import pin_frequencies
from assay.runtimes.openvino.stateful import StatefulSession
from assay.session import Session, SessionSettings

_PAGED_HEAD_MULTIPLE = 16


def open_session(folder: Path, settings: SessionSettings) -> Session:
    chosen, model = settings.chosen, read_outline(folder)
    lack = _lack_for_paging(model)
    if (chosen.paged_attention or chosen.static_step) and lack:
        raise AssayError(
            f"paged attention needs {lack}. Leave paged_attention and static_step out."
        )
    compiler = Compiler(folder, settings)
    pin_frequencies(compiler.model, settings.capacity)
    if lack or chosen.paged_attention is False:
        return StatefulSession(compiler, settings, model)
    return PagedSession(compiler, settings)


def _lack_for_paging(model: Outline) -> str | None:
    if not isinstance(model, Architecture):
        return "a family that is built directly"
    if model.head_dim % _PAGED_HEAD_MULTIPLE:
        return f"a head size that is a multiple of {_PAGED_HEAD_MULTIPLE}, not {model.head_dim}"
    if any(layer.attention.softcap for layer in model.layers):
        return "a model without attn_logit_softcapping"
    return None
