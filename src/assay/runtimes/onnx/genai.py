"""The config with which ONNX Runtime GenAI loads a variant's folder."""

from pathlib import Path
from typing import Any

from assay.artifact import GENAI_CONFIG as GENAI_CONFIG
from assay.errors import AssayError
from assay.model.architecture import Architecture
from assay.model.json_file import read_json, write_json
from assay.model.token_ids import TokenIds, inside
from assay.runtimes.onnx import interface


def genai_config(architecture: Architecture, source: Path, is_fused: bool) -> dict[str, Any]:
    """With the ids that the source's configs name. `set_token_ids` adds the tokenizer's."""
    decoder = {
        "filename": interface.LAST_LOGITS_MODEL,
        "session_options": {"provider_options": []},
        "hidden_size": architecture.hidden_size,
        "head_size": architecture.head_dim,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "num_hidden_layers": len(architecture.layers),
        "inputs": {
            "input_ids": interface.INPUT_IDS,
            "attention_mask": interface.ATTENTION_MASK,
            **({} if is_fused else {"position_ids": interface.POSITION_IDS}),
            "past_key_names": interface.past("%d", "key"),
            "past_value_names": interface.past("%d", "value"),
        },
        "outputs": {
            "logits": interface.LOGITS,
            "present_key_names": interface.present("%d", "key"),
            "present_value_names": interface.present("%d", "value"),
        },
    }
    return {
        "model": {
            "type": architecture.family.genai_type or architecture.model_type,
            "vocab_size": architecture.vocabulary,
            "context_length": architecture.context,
            **genai_ids(TokenIds.read(source, architecture.vocabulary)),
            "decoder": decoder,
        },
        "search": {"max_length": architecture.context, "past_present_share_buffer": is_fused},
    }


def genai_ids(ids: TokenIds) -> dict[str, Any]:
    """GenAI needs all three, and takes token 0 for one that is left out."""
    ends = ids.ends or [ids.spare]
    return {
        "bos_token_id": ends[0] if ids.start is None else ids.start,
        "eos_token_id": ends,
        "pad_token_id": ends[0] if ids.pad is None else ids.pad,
    }


def set_token_ids(folder: Path, ids: TokenIds) -> None:
    """In the folder's config, which may be another tool's. What is right there stays."""
    config, wanted = read_json(folder / GENAI_CONFIG), genai_ids(ids)
    model = config.get("model")
    if not isinstance(model, dict):
        raise AssayError(f"the {GENAI_CONFIG} beside the graph has no model. Repair or delete it.")
    ends = model.get("eos_token_id")
    is_right = {key: bool(inside(model.get(key), ids.vocabulary)) for key in wanted}
    is_right["eos_token_id"] = (ends if isinstance(ends, list) else [ends]) == wanted[
        "eos_token_id"
    ]
    if wrong := {key: value for key, value in wanted.items() if not is_right[key]}:
        write_json(folder / GENAI_CONFIG, config | {"model": model | wrong})
