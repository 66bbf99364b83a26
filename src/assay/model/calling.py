"""Calling any of transformers' causal models, which differ in the arguments that they take."""

from inspect import signature
from typing import Any

from torch import Tensor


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
