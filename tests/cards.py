"""Looking at a shipped folder: its card's snippet against transformers, and its files."""

import re
import sys
from contextlib import chdir

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tiny import ROOT


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def snippet_of(folder):
    return re.search(r"```python\n(.*?)```", card_of(folder), re.DOTALL)[1]


def run_snippet(folder):
    printed = []
    with chdir(folder):
        exec(snippet_of(folder), {"print": printed.append})
    (text,) = printed
    return str(text)


def expected_text(model, **keys):
    """From the user's own folder."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer("The capital of France is")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        **{"max_new_tokens": 16, "do_sample": False, "repetition_penalty": 1.0} | keys,
    )
    return tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def only_letters(model):
    """An edit for `write_model`. Loaders differ on the broken UTF-8 that random weights write."""
    model.lm_head.weight[:36] = model.lm_head.weight[90:] = 0


def holds_a_path(file, *folders):
    """One of these, of this checkout or of the installed libraries."""
    content = file.read_bytes()
    return any(str(folder).encode() in content for folder in (*folders, ROOT, sys.prefix))
