"""Check the C++ with clang-format and clang-tidy: envs/run python kernels/lint.py"""

import subprocess
import sys

from compiling import FLAGS, SOURCES, this_machine, units

if __name__ == "__main__":
    files = [*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp"), *SOURCES.parent.glob("tests/*/*.cpp")]
    style = f"--style=file:{SOURCES}/.clang-format"
    commands = [["clang-format", style, "--dry-run", "-Werror", *map(str, files)]]
    processor = this_machine().partition("-")[0]
    for path, macros, features in units(processor, SOURCES / "operator.cpp"):
        own = [f"-Xclang={word}" for one in features for word in ("-target-feature", f"+{one}")]
        commands.append(["clang-tidy", "--quiet", str(path), "--", *FLAGS, *macros, *own])
    sys.exit(max(map(subprocess.call, commands)))
