"""transformers' caches, as named tensors: keys and values, and the states of recurrent layers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from assay.model.outline import Outline

# By name, since each release of transformers has other kinds.
_WINDOWED = "DynamicSlidingWindowLayer"
_KNOWN = {"DynamicLayer", _WINDOWED, "DummyLayer"}
_KNOWN |= {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}
_STATES = ("conv", "recurrent")


def is_known(cache: Any) -> bool:
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    return type(cache) is DynamicCache and bool(kinds) and kinds <= _KNOWN


def new_cache(model: Any, outline: Outline) -> Any:
    """It keeps what leaves a window, so that it can be truncated and has one length."""
    if outline.attends_only:
        return DynamicCache()
    cache = DynamicCache(config=model.config)
    cache.layers = [DynamicLayer() if type(c).__name__ == _WINDOWED else c for c in cache.layers]
    return cache


def held_in(layer: Any) -> dict[str, Tensor]:
    held = {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
    for kind in _STATES:
        held |= {f"{kind}.{n}": state for n, state in getattr(layer, f"{kind}_states", {}).items()}
    return {part: tensor for part, tensor in held.items() if tensor is not None}


def fill(cache: Any, tensors: Mapping[tuple[int, str], Tensor]) -> None:
    for (layer, part), tensor in tensors.items():
        if part == "key":
            cache.update(tensor, tensors[layer, "value"], layer)
            own = cache.layers[layer]
            own.keys, own.values = tensor, tensors[layer, "value"]  # and not its copies of them
        elif part != "value":
            kind, _, number = part.partition(".")
            getattr(cache.layers[layer], f"update_{kind}_state")(tensor, state_idx=int(number))
