"""Keep padding out of the distances in a traced model's attention.

transformers measures a window, and some models their position bias, in columns of the cache. After
a prompt that was padded on the right, that would count the padding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

# From tokens, mask, positions and the cache, to the logits and the longer cache.
Forward = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, ...]]

# These have attention code of their own, and the tests show that it passes over padding.
_COUNT_TOKENS = ("bloom", "falcon", "stablelm")


def may_count_columns(model: Any) -> bool:
    """In a way other than through the masks that transformers makes for it."""
    return not (model.is_backend_compatible() or model.config.model_type in _COUNT_TOKENS)


@contextmanager
def windows_in_tokens() -> Iterator[None]:
    """Within it, transformers' masks take each token's number in its row for its column."""
    kinds = ("sdpa", "eager")
    for kind in kinds:
        ALL_MASK_ATTENTION_FUNCTIONS[kind] = partial(_by_tokens, ALL_MASK_ATTENTION_FUNCTIONS[kind])
    try:
        yield
    finally:
        for kind in kinds:
            del ALL_MASK_ATTENTION_FUNCTIONS[kind]


def _by_tokens(make_mask: Any, *, mask_function: Any, **keys: Any) -> Any:
    def numbered(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        numbers = keys["attention_mask"].long().cumsum(dim=1) - 1
        return mask_function(row, head, numbers[row, query], numbers[row, key])

    return make_mask(mask_function=numbered if keys.get("local_size") else mask_function, **keys)


def without_gaps(
    forward: Forward, tokens: Tensor, mask: Tensor, positions: Tensor, past: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The model sees each row's tokens side by side, at the price of two more copies of the cache.

    The cache's padding is moved before them and the new padding after them.
    """
    cached = past[0].shape[2]
    old, new = _places(1 - mask[:, :cached]), _places(mask[:, cached:])
    logits, *present = forward(
        tokens.scatter(1, new, tokens),
        mask.scatter(1, torch.cat([old, new + cached], dim=1), mask),
        positions.scatter(1, new, positions),
        [cache.scatter(2, old[:, None, :, None].expand_as(cache), cache) for cache in past],
    )
    added = [cache[:, :, cached:] for cache in present]
    added = [cache.gather(2, new[:, None, :, None].expand_as(cache)) for cache in added]
    longer = (torch.cat(parts, dim=2) for parts in zip(past, added, strict=True))
    return logits.gather(1, new[..., None].expand_as(logits)), *longer


def _places(first: Tensor) -> Tensor:
    """Where each column goes, if those marked `first` go to the front and all keep their order."""
    later = first.sum(dim=1, keepdim=True) + (1 - first).cumsum(dim=1)
    return torch.where(first.bool(), first.cumsum(dim=1), later) - 1
