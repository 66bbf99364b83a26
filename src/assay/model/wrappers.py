"""Vision models around a text model, which computes alone as it does inside them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from assay.errors import AssayError
from assay.model.families import FAMILIES, HEAD, Keys
from assay.model.json_file import read_json
from assay.model.packing import IN_CONFIG

TIED = "tie_word_embeddings"

_CARRIED = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", IN_CONFIG)
_TEXT_MODEL = re.compile(r"(model\.)?(language|text)_model\.(model\.)?")
_IN_DECODER = ("model.layers.", "model.embed_tokens.", "model.norm.")


@dataclass(frozen=True)
class Wrapper:
    text_type: str  # if `text_config` names none
    is_tied: bool = False  # if the config does not say
    defaults: Keys = field(default_factory=dict)  # where they are not the text type's own
    ignored: tuple[str, ...] = ()  # keys that the text model obeys only outside the wrapper
    # It gives a token a position in time, height and width. For text, the three are equal.
    has_mrope: bool = False


_QWEN2_VL = Wrapper("qwen2", defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5}, has_mrope=True)
# Not every model with a `text_config` belongs here: in PaliGemma, a prompt's tokens see later ones.
WRAPPERS = {
    **dict.fromkeys(("llava", "llava_next", "llava_next_video"), Wrapper("llama")),
    **dict.fromkeys(("video_llava", "vipllava", "idefics3", "smolvlm"), Wrapper("llama")),
    "llava_onevision": Wrapper("qwen2"),
    "idefics2": Wrapper("mistral"),
    "internvl": Wrapper("qwen2", is_tied=True),
    "mistral3": Wrapper("mistral", is_tied=True),
    "gemma3": Wrapper("gemma3_text", is_tied=True, ignored=("final_logit_softcapping",)),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": Wrapper("qwen3", defaults={"rope_theta": 5e5}, has_mrope=True),
}

# A published `text_config` often leaves out the sizes that are transformers' defaults.
_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size")
_DEPTH_KEYS = ("num_hidden_layers", "num_attention_heads")
_SIZES = {
    "llama": (32_000, 4096, 11_008, 32, 32),
    "mistral": (32_000, 4096, 14_336, 32, 32),
    "qwen2": (151_936, 4096, 22_016, 32, 32),
    "qwen3": (151_936, 4096, 22_016, 32, 32),
    "phi3": (32_064, 3072, 8192, 32, 32),
    "gemma2": (256_000, 2304, 9216, 26, 8),
    "gemma3_text": (262_208, 2304, 9216, 26, 8),
}


def is_wrapper(folder: Path) -> bool:
    return str(read_json(folder / "config.json").get("model_type")) in WRAPPERS


def text_config(folder: Path) -> dict[str, Any]:
    """The config of a wrapper's text model. Any other model's is returned as it is."""
    config = read_json(path := folder / "config.json")
    if (wrapper := WRAPPERS.get(str(config.get("model_type")))) is None:
        return config
    text = config.get("text_config")
    if text is None and wrapper.has_mrope:  # their first configs are flat
        text = {key: value for key, value in config.items() if key != "vision_config"}
    if not isinstance(text, dict):
        raise AssayError(f"{path} has no text_config. Use the config that came with the weights.")
    kind = wrapper.text_type if wrapper.has_mrope else text.get("model_type", wrapper.text_type)
    sizes = dict(zip((*_SIZE_KEYS, *_DEPTH_KEYS), _SIZES.get(str(kind), ()), strict=False))
    own = sizes | dict(wrapper.defaults) | text | {"model_type": kind}
    own |= {key: config[key] for key in _CARRIED if config.get(key) is not None}
    usual = FAMILIES[kind].defaults if str(kind) in FAMILIES else {}
    own[TIED] = bool(config.get(TIED, wrapper.is_tied) or text.get(TIED, usual.get(TIED)))
    for key in ("architectures", "auto_map", *wrapper.ignored):
        own.pop(key, None)
    for key in ("rope_scaling", "rope_parameters") if wrapper.has_mrope else ():
        if isinstance(rope := own.get(key), dict):
            plain = {k: v for k, v in rope.items() if not k.startswith("mrope") and v != "mrope"}
            own[key] = {"rope_type": plain.pop("type", "default")} | plain
    return own


def text_name(name: str) -> str | None:
    """What the text model alone calls a wrapper's tensor or module. None if it has no such one."""
    if found := _TEXT_MODEL.match(name):
        rest = name[found.end() :]
        return rest if rest.startswith(HEAD) else f"model.{rest}"
    return name if f"{name}.".startswith((*_IN_DECODER, f"{HEAD}.")) else None
