"""A hash of a stage's source, because Snakemake does not see changes in imported code."""

import hashlib
import re
from functools import cache
from pathlib import Path

import assay

_IMPORT = re.compile(r"^\s*from (assay[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# Settings reach a job through its params, and the rest changes no artifact.
_IRRELEVANT = re.compile(r"assay(\.(config(\.(?!text).*)?|errors|progress))?")


@cache
def fingerprint(root: str, package: Path = Path(assay.__file__).parent) -> str:
    """Covers the module `root` and everything of this package that it imports, even indirectly."""
    sources: dict[str, str] = {}
    pending = [root]
    while pending:
        module = pending.pop()
        if module in sources or _IRRELEVANT.fullmatch(module):
            continue
        path = package.joinpath(*module.split(".")[1:])
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if module != root and not path.exists():
            continue  # a name from a module, not a module
        sources[module] = path.read_text(encoding="utf-8")
        for parent, names in _IMPORT.findall(sources[module]):
            pending += [parent, *(f"{parent}.{name}" for name in re.findall(r"\b[a-z]\w*", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
