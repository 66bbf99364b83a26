"""Calling any of transformers' causal models, and reading its cache as named tensors."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from assay.model.outline import Outline


class Caller:
    def __init__(self, model: Any, attends: bool = True) -> None:
        self._attends = attends  # if no layer does, its mask covers only the new tokens
        self._takes = set(signature(model.forward).parameters)
        # transformers 5 has had several names for it.
        self._cache = next(
            filter(self._takes.__contains__, ("cache", "cache_params")), "past_key_values"
        )

    def arguments(
        self, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any, keep: int = 0
    ) -> dict[str, Any]:
        """A model that cannot `keep` only the last logits gives all."""
        mask = mask if self._attends else mask[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": keep}
        needed = {"input_ids": tokens, "attention_mask": mask, self._cache: cache}
        taken = {name: value for name, value in optional.items() if name in self._takes}
        return needed | taken | {"use_cache": True}

    def cache_in(self, output: Any) -> Any:
        return getattr(output, self._cache, None)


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
