"""Greedy tokens from optimum, in its own environment: ROWS NEW_TOKENS FOLDER... → JSON."""

import json
import sys
from pathlib import Path

import torch

rows, new_tokens = json.loads(sys.argv[1]), int(sys.argv[2])


def load(folder):
    if (folder / "model.onnx").exists():
        from onnxruntime import SessionOptions
        from optimum.onnxruntime import ORTModelForCausalLM

        options = SessionOptions()
        options.intra_op_num_threads = 1
        return ORTModelForCausalLM.from_pretrained(folder, session_options=options)
    from optimum.intel import OVModelForCausalLM

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return OVModelForCausalLM.from_pretrained(folder, ov_config=settings)


def generate(model, batch):
    width = max(map(len, batch))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in batch])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch])
    keys = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    return model.generate(input_ids=tokens, attention_mask=mask, **keys)[:, width:].tolist()


def answers(model):
    return [generate(model, [row])[0] for row in rows], generate(model, rows)


print(json.dumps([answers(load(Path(folder))) for folder in sys.argv[3:]]))
