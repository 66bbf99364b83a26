"""Build the library whenever a wheel is built, an editable one too."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "src/assay/runtimes/onnx/libassay_kernels.so"


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, _version: str, build_data: dict[str, Any]) -> None:
        compiling = runpy.run_path(str(Path(self.root, "kernels", "compiling.py")))
        compiling["build_library"](compiling["this_machine"](), Path(self.root, LIBRARY))
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
