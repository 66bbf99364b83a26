"""Calling any of transformers' causal models, which differ in the arguments that they take."""

from inspect import signature
from typing import Any

from torch import Tensor


class Caller:
    def __init__(self, model: Any) -> None:
        self._takes = set(signature(model.forward).parameters)
        # transformers 5 has had two names for it.
        self._cache = "cache" if "cache" in self._takes else "past_key_values"

    def arguments(
        self, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any, keep: int = 0
    ) -> dict[str, Any]:
        """A model that cannot `keep` only the last logits gives all."""
        optional = {"position_ids": positions, "logits_to_keep": keep}
        needed = {"input_ids": tokens, "attention_mask": mask, self._cache: cache}
        taken = {name: value for name, value in optional.items() if name in self._takes}
        return needed | taken | {"use_cache": True}

    def cache_in(self, output: Any) -> Any:
        return getattr(output, self._cache, None)
