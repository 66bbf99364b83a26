"""Outline a model of any type, by having transformers load it and run a few tokens."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import transformers
from safetensors.numpy import save_file
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
)

from assay.artifact import write_record
from assay.errors import AssayError, describe
from assay.model.assembled import CONVERTED, PLACES, Finder
from assay.model.caching import held_in
from assay.model.hollow import hollow_model
from assay.model.json_file import read_json
from assay.model.observing import observe
from assay.model.outline import PARTS, Linear
from assay.model.pickled import TYPES, as_array
from assay.model.plain import make_plain
from assay.model.tensors import FLOATS, Tensors, no_head
from assay.model.traced import Traced, names_own_model, not_causal
from assay.model.wrappers import text_config
from assay.progress import warn

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len")
_UNBOUNDED = 1 << 20  # the context of a model that states none, as with ALiBi


def check_type(folder: Path, own_code: bool) -> None:
    """From the config alone."""
    config = text_config(folder)
    kind, has_code = config["model_type"], names_own_model(config)
    if has_code and own_code:
        return
    if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    if has_code:
        raise AssayError(
            f"model_type {kind!r} needs the model's own Python code. If you have read and trust "
            "it, give the model trust_remote_code: true, and a revision if it is on a hub."
        )
    if kind in CONFIG_MAPPING:
        raise not_causal(f"model_type {kind!r}")
    raise AssayError(
        f"transformers {transformers.__version__} does not know model_type {kind!r}. "
        "Check its spelling in config.json, or upgrade transformers."
    )


def write_outline(folder: Path, own_code: bool) -> tuple[Traced, list[str]]:
    """`folder` has the model's files, and gains its outline and its tensors' places.

    Also returns the stored tensors that the model has no place for.
    """
    stored = Tensors(folder)
    loaded, unused = load_model(folder, stored, own_code)
    seen = observe(loaded)
    hollow = hollow_model(folder, own_code)
    views = {name: view for name, view in make_plain(hollow).items() if view.of in seen.used}
    embedding, head = (
        path_of(loaded, table)
        for table in (loaded.get_input_embeddings(), loaded.get_output_embeddings())
    )
    if loaded.get_submodule(head).weight is loaded.get_submodule(embedding).weight:
        del views[f"{head}.weight"]
        head = embedding
    shapes = {name: list(hollow.get_parameter(name).shape) for name in views}

    def matrix(path: str) -> Linear:
        outputs, inputs = shapes.pop(f"{path}.weight")
        return Linear(path, outputs, inputs)

    tables = {path: matrix(path) for path in {embedding, head}}
    layers = defaultdict(list)
    for path, module in hollow.named_modules():
        # A router is small, and its rounding would choose other experts.
        may_route = hasattr(hollow.get_submodule(path.rpartition(".")[0]), "experts")
        is_called = isinstance(module, nn.Linear) and path not in seen.uncalled
        if is_called and f"{path}.weight" in shapes and not may_route:
            layers[tuple(re.findall(r"\.(\d+)\.", path)[:1])].append(matrix(path))
    config = loaded.config.get_text_config()
    outline = Traced(
        model_type=read_json(folder / "config.json")["model_type"],
        vocabulary=seen.vocabulary,
        context=next(filter(None, (getattr(config, k, 0) for k in _CONTEXT_KEYS)), _UNBOUNDED),
        embedding=tables[embedding],
        head=tables[head],
        layers=list(layers.values()),
        others=shapes,
        head_balance=seen.head_balance,
        cache_shapes=[
            {p: list(t.shape[1 :: 2 if p in PARTS else 1]) for p, t in held_in(layer).items()}
            for layer in seen.cache.layers
        ],
        sliding_window=next(
            filter(None, (getattr(c, "sliding_window", 0) for c in seen.cache.layers)), None
        ),
    )
    if (share := sum(map(math.prod, shapes.values())) / outline.parameters) > 0.1:
        warn(f"{share:.0%} of the model's weights are in no linear layer, and will stay in fp32.")
    outline.save(folder)
    write_record(folder / PLACES, {"state": _place(loaded, seen.used, stored), "views": views})
    return outline, unused


def load_model(folder: Path, stored: Tensors, own_code: bool) -> tuple[Any, list[str]]:
    """In the type of most of its weights, in which transformers can leave them mapped.

    Also returns the tensors that it has no place for.
    """
    sizes: Counter[str] = Counter()
    for name, shape in stored.shapes.items():
        sizes[stored.dtypes[name]] += math.prod(shape)
    if (usual := max(sizes, key=sizes.__getitem__, default="nothing")) not in FLOATS:
        raise AssayError(f"the weights are stored as {usual}. Use the model's float original.")
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=next(kind for kind, name in TYPES.items() if name == usual),
            trust_remote_code=own_code,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
    except Exception as error:  # the model's code may raise anything
        raise AssayError(
            f"transformers cannot load the model ({describe(error):.400}). "
            "Repair it, or install what it asks for."
        ) from None
    faults = dict.fromkeys(found["missing_keys"], "is missing")
    faults |= {name: f"has the shape {list(shape)}" for name, shape, _ in found["mismatched_keys"]}
    heads = [path for path, one in model.named_modules() if one is model.get_output_embeddings()]
    if heads and {name.rpartition(".")[0] for name in found["missing_keys"]} == {*heads}:
        raise no_head(stored.folder, f"{heads[0]}.weight")
    if faults:
        raise AssayError(
            f"the tensor {min(faults)} {faults[min(faults)]}, which does not fit config.json. "
            "Use the config that belongs to these weights."
        )
    return model.eval(), list(found["unexpected_keys"])


def path_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is wanted)


def _place(model: nn.Module, names: set[str], stored: Tensors) -> dict[str, Any]:
    finder, state, converted = Finder(stored), {}, {}
    for name, tensor in model.state_dict().items():
        if name in names and tensor.numel():
            array = as_array(tensor)
            if (pieces := finder.pieces(name, array)) is None:
                pieces = [f"converted.{name}"]
                converted[pieces[0]] = array
            state[name] = {"shape": array.shape, "pieces": pieces}
    if converted:
        save_file(converted, stored.folder / CONVERTED)
    return state
