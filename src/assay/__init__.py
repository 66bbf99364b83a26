"""Export, quantize, verify and benchmark a language model. See docs/architecture.md."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from assay.errors import AssayError

if TYPE_CHECKING:
    from assay.api.model import Chat, Model, load
    from assay.generate import Answer, Options

__all__ = ["SNAKEFILE", "Answer", "AssayError", "Chat", "Model", "Options", "load"]
__version__ = "0.1.0"

# Both runtimes report usage over the network as soon as they are imported, which would also put
# an upload beside a timed run. They read these switches on import, so they are set here.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that cuda:N is nvidia-smi's Nth
os.environ.setdefault("NNCF_CI", "1")  # NNCF has no other switch

# The folder that has workflow/, envs/, profiles/ and config/: in the wheel, or else the checkout.
_PACKAGE = Path(__file__).parent
HOME = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent.parent
SNAKEFILE = str(HOME / "workflow" / "Snakefile")

_MODULES = {
    "Answer": "generate",
    "Options": "generate",
    "Chat": "api.model",
    "Model": "api.model",
    "load": "api.model",
}


def __getattr__(name: str) -> Any:
    """On first use, since every job and every dry run imports this package."""
    if name not in _MODULES:
        raise AttributeError(f"module 'assay' has no attribute {name!r}")
    return getattr(import_module(f"assay.{_MODULES[name]}"), name)
