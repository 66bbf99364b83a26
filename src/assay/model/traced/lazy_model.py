"""A traced model as transformers writes it, with weights that take no memory until used."""

from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from assay.errors import AssayError
from assay.model.torch_device import settle_math
from assay.model.traced.assembled import Assembled, View

_HELD = 4  # weights at a time: stacked experts take two matrices and two biases in turn


def hollow_model(folder: Path, own_code: bool, fused_attention: bool = False) -> Any:
    """In fp32. What it computes for itself, such as rotary frequencies, is real."""
    settle_math()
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
    hollow_out(model)
    return model.eval()


def hollow_out(model: nn.Module) -> None:
    """Each weight becomes one zero in the weight's shape."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            nothing = torch.zeros(()).expand(weight.shape)
            setattr(module, name, nn.Parameter(nothing, requires_grad=False))


def load_buffers(model: nn.Module, tensors: Assembled) -> None:
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in tensors.state:
            stored = tensors.own(name)
            buffer.copy_(
                torch.tensor(stored.astype(np.float64) if buffer.is_floating_point() else stored)
            )


class Streaming(TorchFunctionMode):
    """Within it, each operation on a hollow weight gets the real one, however it came by it."""

    def __init__(self, model: nn.Module, tensors: Assembled) -> None:
        super().__init__()
        load_buffers(model, tensors)
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._tensors = tensors
        self._read = lru_cache(_HELD)(self._floats)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__" and not isinstance(found := func(*args), Tensor):
            return found  # such as its shape
        args, kwargs = tree_map_only(nn.Parameter, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self, weight: nn.Parameter) -> Tensor:
        return self._read(self._names[id(weight)]) if id(weight) in self._names else weight

    def _floats(self, name: str) -> Tensor:
        if name not in self._tensors.state:
            raise AssayError(
                f"the model uses {name} for some texts only, which cannot be traced. Use another."
            )
        return torch.from_numpy(self._tensors.own(name).astype(np.float32, copy=False))


def _on_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)


def make_plain(model: nn.Module) -> dict[str, View]:
    """Returns where each of its parameters is in the model as it was."""
    views = {}
    for path, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            model.set_submodule(path, _linear(module.weight.shape[::-1], has_bias=True))
            views[f"{path}.weight"] = View(f"{path}.weight", transposed=True)
        elif hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
            experts = _Experts(module)
            model.set_submodule(path, experts)
            for name, _ in experts.named_parameters():
                _, number, matrix, kind = name.split(".")
                views[f"{path}.{name}"] = (
                    View(f"{path}.{matrix}", int(number), module.is_transposed)
                    if kind == "weight"
                    else View(f"{path}.{matrix}_bias", int(number))
                )
    return {name: views.get(name, View(name)) for name, _ in model.named_parameters()}


class _Experts(nn.Module):
    """For transformers' stacked experts. Each multiplies only the tokens that chose it."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        if getattr(stacked, "has_post_expert_norm", False):
            raise AssayError("a norm after each expert is not implemented. Use a model without it.")
        # In a tuple, it is no part of this module.
        self._activation = (stacked._apply_gate if stacked.has_gate else stacked.act_fn,)
        names = "gate_up_proj" if stacked.has_gate else "up_proj", "down_proj"
        shapes = {name: getattr(stacked, name).shape[1:] for name in names}
        order = -1 if stacked.is_transposed else 1
        self.each = nn.ModuleList(
            nn.ModuleDict(
                {n: _linear(s[::order], has_bias=stacked.has_bias) for n, s in shapes.items()}
            )
            for _ in range(len(stacked.down_proj))
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[tokens, width]`, and twice `[tokens, choices]`."""
        choices, chosen = top_k_index.shape[1], top_k_index.reshape(-1)
        inputs = hidden_states[:, None].expand(-1, choices, -1).flatten(0, 1)
        places, outputs = [], []
        for number, expert in enumerate(self.each):
            up, down = expert.children()
            places.append((chosen == number).nonzero()[:, 0])
            outputs.append(down(self._activation[0](up(inputs.index_select(0, places[-1])))))
        results = inputs.new_zeros(inputs.shape[0], outputs[0].shape[1])
        results = results.index_put((torch.cat(places),), torch.cat(outputs))
        return (results.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(dim=1)


def _linear(shape: tuple[int, ...], has_bias: bool) -> nn.Linear:
    outputs, inputs = shape
    linear = nn.Linear(inputs, outputs, has_bias, device="meta")
    hollow_out(linear)
    return linear
