"""Give every matrix of a hollow model an `nn.Linear`, the one form that later stages look for."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from assay.errors import AssayError
from assay.model.assembled import View
from assay.model.hollow import hollow_out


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
