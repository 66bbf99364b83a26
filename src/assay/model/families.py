"""Model families as data: where each keeps its tensors. Found by `model_type`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Module paths, as in the checkpoint and in transformers. The last nine are within a layer."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"


FAMILIES = {"llama": Family()}
