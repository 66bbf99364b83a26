"""transformers' `generate`, which optimum's models have too."""

import time
from typing import Any

import torch

from comparison.engines import Generated, Rows


class _Clock:
    """A streamer. `generate` hands it the prompt, then each token as soon as it is chosen."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_generate(model: Any, prompts: Rows, new_tokens: int, **options: Any) -> Generated:
    tokens, clock = torch.tensor(prompts), _Clock()
    model.generation_config.eos_token_id = None
    with torch.inference_mode():
        start = time.perf_counter()
        whole = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            do_sample=False,
            streamer=clock,
            **options,
        )
    first, last = clock.times[1], clock.times[-1]
    return Generated(first - start, last - first, whole[:, tokens.shape[1] :].tolist())


def prompt_logits(model: Any, row: list[int]) -> Any:
    tokens = torch.tensor([row])
    with torch.inference_mode():
        return model(tokens, attention_mask=torch.ones_like(tokens)).logits[0].float().numpy()
