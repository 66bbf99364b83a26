"""Models as users bring them, each with the logits that transformers or peft computes for it."""

import json
import warnings

import numpy as np
import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from assay.checkpoint.pin import download
from assay.config import ModelEntry

from tiny import BASE, _tokenizer, oracle

ROW = [256, *range(3, 250, 7), 5, 257]
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}
_QWEN_VISION |= {"intermediate_size": 32, "out_hidden_size": 128}


def pin(source, tmp_path, **keys):
    download(ModelEntry(source=str(source), **keys), tmp_path / "source")
    return tmp_path / "source"


def warnings_in(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


def logits_of(model, row=ROW):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([row])).logits[0].numpy()


def assert_logits(source, expected, row=ROW):
    np.testing.assert_allclose(oracle(source, [row])[0], expected, atol=3e-4)


def edit_json(path, **keys):
    """A key that is given as `...` is removed."""
    edited = json.loads(path.read_text()) | keys
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not ...}))


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, {"format": "pt"})


def rename(path, new_name):
    edit_tensors(path, lambda tensors: {new_name(name): t for name, t in tensors.items()})


def write_adapter(
    base, folder, kind="Lora", vocabulary=None, step=0.05, named=None, loader=None, **keys
):
    """Returns the logits of peft's unmerged model, which differ from the base's."""
    torch.manual_seed(0)
    model = (loader or AutoModelForCausalLM).from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    before = logits_of(model)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    if kind == "Lora":
        keys = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | keys
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, getattr(peft, f"{kind}Config")(**keys))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += step * torch.randn(weight.shape)
        model.save_pretrained(folder, save_embedding_layers=bool(vocabulary) or "auto")
    if named:
        edit_json(folder / "adapter_config.json", base_model_name_or_path=named)
    after = logits_of(model)
    assert np.abs(after[:, : before.shape[1]] - before).max() > 3e-3
    return after


def merge_beside(base, adapter):
    """As a training script does that saves the merged model into the adapter's folder."""
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(adapter)


def write_wrapper(folder, kind, text, **keys):
    """Returns the wrapper's own logits."""
    text = BASE | {"tie_word_embeddings": False, "head_dim": 32, "pad_token_id": 0} | text
    vision = _QWEN_VISION if kind.startswith("qwen") else _VISION
    if kind == "internvl":
        vision = vision | {"image_size": [28, 28], "patch_size": [14, 14]}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision), **keys)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.08 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    if "qwen2" in config.text_config.model_type:  # the one class that transformers takes for it
        edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    return logits_of(model)
