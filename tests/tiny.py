"""Seeded tiny models, written by transformers itself."""

from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

ROOT = Path(__file__).parent.parent

BASE = {
    "vocab_size": 272,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "tied": {},
    "biased": {
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 48,  # not hidden_size / heads
        "rope_parameters": LLAMA3,
        "eos_token_id": [257, 10],
        "dtype": torch.bfloat16,
        "shard": "200KB",
    },
    "ungrouped": {
        "num_key_value_heads": 4,
        "intermediate_size": 176,  # 32 does not divide it, and it has an odd number of groups
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
        "dtype": torch.float16,
    },
}
TEXT = " ".join(f"Line {n * n} of the text, 第{n}行." for n in range(200))


def shared(path):
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        pytest.skip(f"../shared/data/{path} is absent")
    return found


def write_model(folder, dtype=torch.float32, shard="1GB", edit=None, **config):
    """Its weights are large enough that a wrong mask, rotation or norm moves the logits far."""
    model = AutoModelForCausalLM.from_config(LlamaConfig(**BASE | config))
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=random)
        if weight.ndim == 1:
            weight.data = values * 0.2 + ("norm" in name)
        else:
            weight.data = values * _gain(name) * weight.shape[1] ** -0.5
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    _tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("The tiny model's licence.\n")
    return folder


def _gain(name):
    if "embed" in name or "lm_head" in name:
        return 3.0
    return 1.3 if "q_proj" in name or "k_proj" in name else 1.0


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def add_start_token(folder):
    """Have the folder's tokenizer begin each text with `<s>`, as Llama's own do."""
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    core.save(str(folder / "tokenizer.json"))


def oracle(folder, rows):
    """transformers' logits for each row alone, with no cache and no padding."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return [model(torch.tensor([row])).logits[0].numpy() for row in rows]
