"""Our kernels' library, which was compiled when this package was installed.

A variant's folder has a copy for other programs. llm-assay never loads that one.
"""

import ctypes
from pathlib import Path

from assay.errors import AssayError
from assay.model.outline import PARTS, Caches, Outline

LIBRARY = "libassay_kernels.so"
CHOICE = "assay.instruction_set"  # the session's config entry that the library reads
INSTRUCTION_SETS = ("avx512-vnni", "avx2", "arm-dotprod", "plain")
MOST_HEAD_DIM = 512


def joined_caches(model: Outline) -> Caches:
    """The operator's cache looks like that of one layer, which has the heads of all."""
    heads, width = model.caches[0, "key"]
    return {(0, part): (heads * len(model.caches) // len(PARTS), width) for part in PARTS}


def installed_library() -> Path:
    if not (path := Path(__file__).with_name(LIBRARY)).is_file():
        raise AssayError(f"{path} is missing. Install llm-assay again with pip, which compiles it.")
    return path


def usable_instruction_sets() -> list[str]:
    """The fastest first."""
    find = ctypes.CDLL(str(installed_library())).assay_instruction_set
    find.restype = ctypes.c_char_p
    return [name for name in INSTRUCTION_SETS if find(name.encode())]


def instruction_set(chosen: str | None) -> str:
    usable = usable_instruction_sets()
    if chosen and chosen not in usable:
        raise AssayError(
            f"this processor lacks the instruction set {chosen}. "
            f"Use one of {', '.join(usable)}, or leave instruction_set out."
        )
    return chosen or usable[0]
