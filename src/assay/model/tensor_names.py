"""A checkpoint's tensors under the names that transformers' causal model gives them."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from assay.errors import AssayError
from assay.model.families import EMBEDDING, HEAD
from assay.model.tensors import Tensors
from assay.model.wrappers import is_wrapper, text_name

# What torch.compile, DDP, FSDP, activation checkpointing and peft add to a module's name.
_ANYWHERE = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_IN_FRONT = re.compile(r"^(module\.|_forward_module\.|base_model\.model\.)+")
# A Lightning module holds the whole model, head included, as its `model`.
_IN_LIGHTNING = ("model.model.", f"model.{HEAD}.")
_OTHER_SENSES = re.compile(
    r"(?<![a-z])(vision|visual|(image|video)_(tower|newline)|audio_|modal_projector|connector\.)"
)
# Older files hold what transformers now computes.
_COMPUTED = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|position_ids|(attn|attention)\.bias)$"
)


class Renamed(Tensors):
    def __init__(self, stored: Tensors, names: Mapping[str, str]) -> None:
        """`names` leads from each new name to the stored one."""
        self.folder, self._stored, self._names = stored.folder, stored, names
        self.shapes = {name: stored.shapes[old] for name, old in names.items()}
        self.dtypes = {name: stored.dtypes[old] for name, old in names.items()}

    def rows(self, name: str, rows: slice) -> NDArray[Any]:
        return self._stored.rows(self._names[name], rows)


def text_tensors(folder: Path, is_built: bool) -> Tensors:
    """They are `Renamed` if other tools would not find them in the files as they are."""
    stored = Tensors(folder)
    names = {without_prefixes(name): name for name in stored.shapes}
    if any(name.startswith(_IN_LIGHTNING) for name in names):
        names = {name.removeprefix("model."): old for name, old in names.items()}
    if len(names) < len(stored.shapes):
        twice = min(stored.shapes.keys() - names.values())
        raise AssayError(f"{folder} holds {twice} under two names. Save the model again.")
    if unmerged := [name for name in names if ".base_layer." in name]:
        raise AssayError(
            f"{folder} holds a PEFT model whose adapter is not merged, as {unmerged[0]} shows. "
            "Save the adapter with save_pretrained(), or the result of merge_and_unload()."
        )
    if is_wrapper(folder):
        text = {name: old for name, old in names.items() if not serves_other_senses(name)}
        names = {text_name(name) or name: old for name, old in text.items()}
    elif is_built and f"{EMBEDDING}.weight".removeprefix("model.") in names:
        names = {n if n.startswith(HEAD) else f"model.{n}": old for n, old in names.items()}
    is_same = list(names) == list(stored.shapes)
    return stored if is_same else Renamed(stored, names)


def without_prefixes(name: str) -> str:
    return _IN_FRONT.sub("", _ANYWHERE.sub("", name))


def serves_other_senses(name: str) -> bool:
    """Whether it belongs to a vision or audio tower, which no text passes through."""
    return bool(_OTHER_SENSES.search(name))


def notable(unused: Iterable[str]) -> Collection[str]:
    """Those of the tensors that no layer reads which may have been meant to change the logits."""
    return sorted(n for n in unused if not (_COMPUTED.search(n) or serves_other_senses(n)))
