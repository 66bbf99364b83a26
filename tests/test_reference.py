import numpy as np
import pytest
import torch

from assay.checkpoint import Checkpoint
from assay.reference import StreamedModel

from losses import gptq_tensors, kl_of
from tiny import MODELS, oracle, write_model

TOKENS = np.random.default_rng(0).integers(256, size=(20, 64))  # more than one call's worth
no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, no_gpu])])
@pytest.mark.parametrize("name", MODELS)
def test_one_layer_at_a_time_gives_the_whole_models_logits(tmp_path, name, device):
    model = StreamedModel(Checkpoint(write_model(tmp_path, **MODELS[name])), device)
    hidden = model.embed(torch.from_numpy(TOKENS))
    for index in range(2):
        with model.layer(index) as layer:
            model.advance(index, hidden)
        assert all(weight.is_meta for weight in layer.parameters())
    logits = torch.stack(list(model.head(hidden)))
    np.testing.assert_allclose(logits, oracle(tmp_path, TOKENS.tolist()), atol=2e-4)


@pytest.mark.gpu
@no_gpu
def test_calibration_on_a_gpu_loses_what_it_does_on_the_cpu(tmp_path):
    checkpoint = Checkpoint(write_model(tmp_path / "model"))
    cpu, cuda = (gptq_tensors(checkpoint, TOKENS, device=device) for device in ("cpu", "cuda"))
    assert kl_of(checkpoint, cuda) == pytest.approx(kl_of(checkpoint, cpu), rel=0.25)
