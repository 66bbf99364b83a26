"""Open an OpenVINO variant with the kind of attention that its settings ask for."""

from pathlib import Path

from assay.errors import AssayError
from assay.model.architecture import read_architecture
from assay.runtimes.openvino.compiler import Compiler
from assay.runtimes.openvino.paged import PagedSession
from assay.runtimes.openvino.stateful import StatefulSession
from assay.session import Session, SessionSettings

_PAGED_HEAD_MULTIPLE = 16


def open_session(folder: Path, settings: SessionSettings) -> Session:
    chosen, head_dim = settings.chosen, read_architecture(folder).head_dim
    can_page = head_dim % _PAGED_HEAD_MULTIPLE == 0
    if (chosen.paged_attention or chosen.static_step) and not can_page:
        raise AssayError(
            f"paged attention needs a head size that is a multiple of {_PAGED_HEAD_MULTIPLE}, "
            f"not {head_dim}. Leave paged_attention and static_step out."
        )
    paged = can_page and chosen.paged_attention is not False
    return (PagedSession if paged else StatefulSession)(Compiler(folder, settings), settings)
