import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from assay.sources import tokenizer

from vocabularies import edit

NAMED = [(name, kind) for name, kinds in tokenizer._AS_NAMED.items() for kind in kinds]
NAMED += [("PreTrainedTokenizerFast", kind) for kind in ("llama", "qwen2")]
NAMED += [("GPT2TokenizerFast", "gpt2"), ("LlamaTokenizer", "llama"), ("GPT2Tokenizer", "phi3")]
WITHOUT_TORCH = """
import pathlib, sys
from assay.checkpoint.pin import download
from assay.config import ModelEntry, Variant
from assay.quantize import WeightInputs, write_weights
from assay.sources.tokenizer import encode_chat, load_tokenizer

download(ModelEntry(source=sys.argv[1]), source := pathlib.Path("source"))
recipe = Variant(runtime="onnxruntime", precision="int4", method="rtn").recipe
write_weights(recipe, WeightInputs(source), pathlib.Path("weights"))
assert not {"torch", "transformers", "huggingface_hub"} & sys.modules.keys()
encode_chat(load_tokenizer(source), [{"role": "user", "content": "a"}], True)
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(("name", "model_type"), NAMED)
def test_the_tokenizer_is_the_one_that_transformers_chooses(builds, tmp_path, name, model_type):
    for path in builds.source.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=name)
    ours, theirs = tokenizer.load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_pinning_rounding_and_tokenizing_import_no_torch(builds, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, builds.root / "model"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
