"""transformers, eager or compiled: the baseline."""

from assay.config import Settings, Variant
from assay.config.base import Several
from assay.config.settings import Sweep
from assay.runtimes import Footprint, Runtime


class PyTorchSweep(Sweep):
    compile: Several[bool] | None = None
    """PyTorch: run the token step under `torch.compile`, with a static cache."""


class PyTorchVariant(Variant):
    settings: PyTorchSweep = PyTorchSweep()


class PyTorch(Runtime):
    variant = PyTorchVariant
    devices = ("cpu", "cuda")
    precisions = ("fp32", "bf16", "fp16")
    libraries = ("torch", "transformers")
    session_imports = "torch"
    is_baseline = True

    def footprint(self, variant: Variant, chosen: Settings) -> Footprint:
        return Footprint(cached=variant.precision, computed=variant.precision)
