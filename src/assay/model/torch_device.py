"""Setting torch up: a device by name, and a way round a race in the MKL of its x86 wheels."""

import re
from functools import cache

import torch

from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.gpus import Target, missing_code


@cache
def settle_math() -> None:
    """Call this before a process computes anything. It computes one value on one thread.

    MKL chooses its vector kernels on first use. If that is on several threads at once, one of them
    may get a kernel that is right to four digits only, which spoils the fp32 reference.
    """
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
        function(one)


def torch_device(name: str) -> torch.device:
    """`auto` is a GPU if torch can use one. Any other name is what it says, or an error."""
    settle_math()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and not _missing_code("cuda") else "cpu"
    if kind_of(name) == "cpu":
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise AssayError(
            f"torch {torch.__version__} is not built for CUDA. Install one that is (for the "
            "workflow, --sdm conda does), or use the device cpu."
        )
    if index_of(name) >= torch.cuda.device_count():
        raise AssayError(
            f"torch finds no {name}: it sees {torch.cuda.device_count()} GPUs. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    if why := _missing_code(name):
        raise AssayError(why)
    return torch.device("cuda", index_of(name))


def _missing_code(device: str) -> str | None:
    listed = re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(torch.cuda.get_arch_list()))
    built = [Target.of(int(number), kind == "compute", suffix) for kind, number, suffix in listed]
    return missing_code("torch", built, device)
