"""A traced model as transformers writes it, with weights that take no memory until used."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM

from assay.model.assembled import Assembled


def hollow_model(folder: Path, own_code: bool, fused_attention: bool = False) -> Any:
    """In fp32. What it computes for itself, such as rotary frequencies, is real."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    make = partial(
        AutoModelForCausalLM.from_config,
        config,
        dtype=torch.float32,
        trust_remote_code=own_code,
        experts_implementation="eager",
    )
    model = None
    with register_module_parameter_registration_hook(_on_meta):
        with suppress(ValueError):  # not every model has it
            model = make(attn_implementation="sdpa") if fused_attention else None
        model = make(attn_implementation="eager") if model is None else model
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(nothing(weight.shape), requires_grad=False))
    return model.eval()


def nothing(shape: Any) -> Tensor:
    return torch.zeros(()).expand(shape)


def load_buffers(model: nn.Module, tensors: Assembled) -> None:
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in tensors.state:
            stored = tensors.own(name)
            buffer.copy_(
                torch.tensor(stored.astype(np.float64) if buffer.is_floating_point() else stored)
            )


def stream_weights(model: nn.Module, tensors: Assembled) -> None:
    """Each layer gets its weights for the time of a call. The others are loaded now."""

    def fill(weights: dict[str, nn.Parameter], *_: object) -> None:
        for name, weight in weights.items():
            weight.data = torch.from_numpy(tensors.own(name).astype(np.float32, copy=False))

    def empty(weights: dict[str, nn.Parameter], *_: object) -> None:
        for weight in weights.values():
            weight.data = nothing(weight.shape)

    load_buffers(model, tensors)
    rest = {name: weight for name, weight in model.named_parameters() if name in tensors.state}
    for path, layer in _layers(model, ""):
        own = {name: rest.pop(name) for name, _ in layer.named_parameters(path) if name in rest}
        layer.register_forward_pre_hook(partial(fill, own))
        layer.register_forward_hook(partial(empty, own))
    fill(rest)


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _on_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)
