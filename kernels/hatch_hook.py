"""Build the library whenever a wheel is built. An editable install gets it in the checkout."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "assay/runtimes/onnx/libassay_kernels.so"


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            output = Path(self.root, "src", LIBRARY)
        else:
            self._scratch = tempfile.TemporaryDirectory()  # it goes with this object
            output = Path(self._scratch.name, Path(LIBRARY).name)
            build_data["force_include"][str(output)] = LIBRARY
        compiling = runpy.run_path(str(Path(self.root, "kernels", "compiling.py")))
        compiling["build_library"](compiling["this_machine"](), output)
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
