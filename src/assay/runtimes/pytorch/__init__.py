"""transformers, eager or compiled: the baseline."""

from assay.runtimes import Runtime


class PyTorch(Runtime):
    libraries = ("torch", "transformers")
    session_imports = "torch"
    is_baseline = True
