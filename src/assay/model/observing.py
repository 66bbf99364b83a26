"""What a few random tokens show of a loaded model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from assay.errors import AssayError, describe
from assay.model.caching import held_in, is_known
from assay.model.calling import Caller
from assay.model.outline import PARTS
from assay.model.traced import not_causal

_ROWS, _LENGTH = 5, 16  # of random tokens. The second row is the first, but for its last token.
_OUTLIER = 4.0  # times the median size


@dataclass(frozen=True)
class Observed:
    vocabulary: int
    cache: Any
    used: set[str]  # the names of the stored tensors that text needs
    uncalled: set[str]  # linear layers, whose weights it may still use in another way
    head_balance: list[float] | None


class _Watch(TorchFunctionMode):
    """Sees which weights text needs. A model that also takes images has others."""

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            self.seen.update(map(id, value if isinstance(value, list | tuple) else [value]))
        return func(*args, **(kwargs or {}))


def observe(model: Any) -> Observed:
    if (head := model.get_output_embeddings()) is None:
        raise not_causal(type(model).__name__)
    head_inputs: list[torch.Tensor] = []
    head.register_forward_pre_hook(lambda _, given: head_inputs.append(given[0]))
    uncalled = {path for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    for path in uncalled:
        model.get_submodule(path).register_forward_hook(lambda *_, p=path: uncalled.discard(p))
    caller, name = Caller(model), type(model).__name__
    vocabulary, seeded = len(model.get_input_embeddings().weight), torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, (_ROWS, _LENGTH), generator=seeded)
    tokens[1, :-1], tokens[1, -1] = tokens[0, :-1], (tokens[0, -1] + 1) % vocabulary
    positions = torch.arange(_LENGTH).expand_as(tokens)
    try:
        with torch.no_grad(), _Watch() as watch:
            output = model(**caller.arguments(tokens, torch.ones_like(tokens), positions, None))
    except Exception as error:
        raise AssayError(
            f"{name} does not run in transformers ({describe(error):.400}). "
            "Repair it, or use another model."
        ) from None
    *earlier, last = (output.logits[0] - output.logits[1]).float().abs().amax(dim=1).tolist()
    cache = caller.cache_in(output)
    # In 16 bits, rounding alone can tell the rows apart. Parity would still show the fault.
    if max(earlier) > last / 100 and (model.dtype == torch.float32 or not is_known(cache)):
        raise not_causal(f"{name}, which lets a token see later ones,")
    if not is_known(cache) or not all(map(_has_plain_heads, cache.layers)):
        raise AssayError(
            f"{name} keeps a kind of cache that the traced exporter does not know. Use a model "
            "whose layers keep keys and values, or transformers' usual recurrent states."
        )
    state = model.state_dict(keep_vars=True)
    needed = {n for n, t in state.items() if id(t) in watch.seen or not isinstance(t, nn.Parameter)}
    balance = _balance(head_inputs[0]) if head_inputs else None
    return Observed(output.logits.shape[-1], cache, needed, uncalled, balance)


def _has_plain_heads(layer: Any) -> bool:
    tensors = [tensor for part, tensor in held_in(layer).items() if part in PARTS]
    length = min(_LENGTH, getattr(layer, "sliding_window", math.inf) - 1)
    return all(tensor.ndim == 4 and tensor.shape[::2] == (_ROWS, length) for tensor in tensors)


def _balance(inputs: torch.Tensor) -> list[float] | None:
    """Factors for the head's columns that give finer steps to those with huge inputs, if any.

    Some of GPT-2's are hundreds of times the others, and would make most of its rounding error.
    """
    sizes = inputs[:, 1:].float().square().mean((0, 1)).sqrt()  # a first token is unlike others
    ratios = (sizes / sizes.median()).clamp(min=1)
    if not _OUTLIER < ratios.max() < math.inf:
        return None
    # The root, in coarse steps so that a machine's rounding seldom shows.
    return torch.exp2((2 * ratios.log2()).round() / 4).tolist()
