"""Compile the kernels with PyPI's `ziglang`, so that no system compiler is needed.

To write the library for another machine: python kernels/compiling.py aarch64-linux OUTPUT
"""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
ZIG = (sys.executable, "-m", "ziglang")
# Without contraction, every instruction set rounds alike.
FLAGS = (
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-Wall", "-Wextra", "-Wno-psabi"),
)
_AVX2 = ("avx2", "fma", "f16c")
# By processor, with each one's features. `instruction_sets.h` asks for the same at run time.
INSTRUCTION_SETS = {
    "x86_64": {
        "plain": (),
        "avx2": _AVX2,
        "avx512_vnni": (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    },
    "aarch64": {"plain": (), "arm_dotprod": ("dotprod",)},
}
_SHARED = ("program.cpp", "request.cpp", "forward.cpp")


def this_machine() -> str:
    processor = platform.machine().replace("arm64", "aarch64")
    if processor not in INSTRUCTION_SETS or sys.platform not in ("linux", "darwin"):
        sys.exit(
            f"llm-assay has no kernels for {sys.platform} on {processor}. "
            "Use Linux or macOS, on x86-64 or 64-bit Arm."
        )
    return f"{processor}-{'macos' if sys.platform == 'darwin' else 'linux'}"


def units(processor: str, entry: Path) -> list[tuple[Path, list[str], tuple[str, ...]]]:
    """Each source file with its macros and the features that it may use.

    The linker keeps the first copy of an inline function, so the plainest code comes first.
    """
    return [
        *((path, [], ()) for path in (entry, *(SOURCES / name for name in _SHARED))),
        *(
            (SOURCES / "kernels.cpp", [f"-DASSAY_{name.upper()}", f"-DASSAY_KERNELS={name}"], own)
            for name, own in INSTRUCTION_SETS[processor].items()
        ),
    ]


def compile_and_link(commands: Sequence[Sequence[str]], link: Sequence[str], output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        objects = [f"{folder}/{number}.o" for number in range(len(commands))]
        whole = [[*one, "-c", "-o", path] for one, path in zip(commands, objects, strict=True)]
        list(pool.map(subprocess.check_call, whole))
        output.unlink(missing_ok=True)  # a running process may have it mapped
        subprocess.check_call([*link, *objects, "-o", str(output)])


def build(target: str, entry: Path, output: Path, *link: str) -> None:
    """`target` is Zig's name for a processor, a system and a libc."""
    compiler = (*ZIG, "c++", "-target", target, "-O3", "-g0", *FLAGS, f"-I{SOURCES}")
    commands = [
        [*compiler, "-mcpu=" + "+".join(("baseline", *features)), *macros, str(path)]
        for path, macros, features in units(target.partition("-")[0], entry)
    ]
    compile_and_link(commands, [*ZIG, "cc", "-target", target, "-O2", "-s", *link], output)


def build_library(machine: str, output: Path) -> None:
    target = f"{machine}-gnu.2.17" if machine.endswith("linux") else machine
    build(target, SOURCES / "operator.cpp", output, "-shared")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    build_library(sys.argv[1], Path(sys.argv[2]))
