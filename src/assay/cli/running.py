"""`assay init`, `assay run` and `assay clean`."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from contextlib import chdir, redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path

from assay import HOME
from assay.config import ModelEntry
from assay.config.loading import load_config, origin, read_yaml
from assay.config.text import user_path
from assay.errors import AssayError, DownloadError
from assay.model import check_config, foreseen, guessed_context, guessed_widths
from assay.model.configuration import text_config
from assay.model.outline import is_odd
from assay.runtimes.onnx.constraints import obstacle
from assay.sources.lineage import local_base
from assay.sources.quantization_config import read_packing

_CONFIG = Path("config.yaml")


def init(parsed: Namespace) -> None:
    if _CONFIG.exists():
        raise AssayError(f"{_CONFIG} is here already. Edit it, or move it away first.")
    _write(parsed.model)
    print("Edit it if you like, then run: assay run")


def run(parsed: Namespace) -> None:
    flags = [_relative(flag) for flag in parsed.rest]
    has_model = bool(flags) and not (flags[0].startswith("-") or _is_a_target(flags[0]))
    model = flags.pop(0) if has_model else None
    if find_spec("snakemake") is None:
        raise AssayError("this needs Snakemake. Install llm-assay with its dependencies.")
    own = ["--snakefile", str(HOME / "Snakefile")]
    flags = _targets_first(_with_shipped_profile(flags))
    asked = _as_snakemake_reads([*own, *flags])
    if not asked.configfile:
        _prepare(model, Path(asked.directory or "."))
    elif model is not None:
        raise AssayError("--configfile names its own models. Leave the model or the flag out.")
    for path in asked.configfile:
        read_yaml(Path(path))  # Snakemake reads it first, with no limits and with tracebacks
    if not (asked.cores or asked.jobs) and asked.executor in (None, "local", "dryrun", "touch"):
        own += ["--cores", "all"]
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", *own, *flags])


def clean(parsed: Namespace) -> None:
    from assay.pipeline.clean import clean_results

    files = [Path(path).absolute() for path in parsed.configfile or ()] or [_CONFIG]
    with chdir(parsed.directory):
        clean_results(load_config(files), origin(files, None), parsed.dry_run)


def _as_snakemake_reads(flags: list[str]) -> Namespace:
    """With what its profiles set. Flags can be joined, shortened and repeated in many ways."""
    from snakemake.cli import parse_args

    said = io.StringIO()  # which profiles it uses, as it will say again
    try:
        with redirect_stderr(said):
            return parse_args(flags)[1]
    except SystemExit as stop:
        if not stop.code:  # it has printed its help or its version
            raise
        why = said.getvalue().strip().rpartition("\n")[2].partition("rror: ")[2]
    except Exception as error:  # the parsers of its values share no narrower class
        why = str(error)
    raise AssayError(f"Snakemake refuses the flags: {why.rstrip('. ')}. See snakemake --help.")


def _with_shipped_profile(flags: list[str]) -> list[str]:
    changed = list(flags)
    for at, (before, flag) in enumerate(zip(["", *flags], flags, strict=False)):
        name, equals, value = flag.rpartition("=")
        is_named = _spells(name if equals else before, "--profile", "--p")
        if is_named and value == "slurm" and not Path(value).exists():
            if find_spec("snakemake_executor_plugin_slurm") is None:
                raise AssayError("this needs snakemake-executor-plugin-slurm. Install it with pip.")
            changed[at] = f"{name}{equals}{HOME / 'profiles' / value}"
    return changed


def _spells(flag: str, name: str, shortest: str) -> bool:
    """argparse takes any start of a flag's name, and itself refuses one that is ambiguous."""
    return name.startswith(flag) and flag.startswith(shortest)


def _relative(flag: str) -> str:
    """Snakemake knows a target by its relative path only."""
    is_result = flag.startswith(f"{Path.cwd()}/results/")
    return flag.removeprefix(f"{Path.cwd()}/") if is_result else flag


def _is_a_target(flag: str) -> bool:
    is_result = flag.startswith(("results/", "./results/")) and not flag.endswith((".yaml", ".yml"))
    return is_result or (flag == "all" and not Path(flag).exists())


def _targets_first(flags: list[str]) -> list[str]:
    """Snakemake would take a target after `--configfile` for one more config."""
    targets, others, is_listing = list[str](), list[str](), False
    for flag in flags:
        if flag.startswith("-"):
            is_listing = _spells(flag, "--configfiles", "--configf")
        (targets if is_listing and _is_a_target(flag) else others).append(flag)
    return targets + others


def _prepare(model: str | None, folder: Path) -> None:
    if model is not None and folder != Path() and os.path.isdir(user_path(model)):  # noqa: PTH112
        model = str(user_path(model).absolute())
    if not (folder / _CONFIG).exists() and model is None:
        raise AssayError(
            f"there is no {folder / _CONFIG}. Name a model, before any flag: assay run OWNER/NAME"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        if not _CONFIG.exists():
            _write(model)
        elif model is not None and not _names(model):
            raise AssayError(
                f"{folder / _CONFIG} is here already, and does not have {model}. Add it under "
                "models and run assay run alone, or use another folder. A target starts with "
                "results/."
            )


def _names(model: str) -> bool:
    listed = load_config([_CONFIG]).models
    sources = {os.path.abspath(one.folder) for one in listed.values()}  # noqa: PTH100
    return model in listed or os.path.abspath(user_path(model)) in sources  # noqa: PTH100


def _write(model: str | None) -> None:
    text = config_for(model)
    with _CONFIG.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {_CONFIG.absolute()}.")


_MODEL = re.compile(r"(?<=^models:\n)  \S+ \S+", re.MULTILINE)
_LENGTHS = re.compile(r"(?<=length: )\d+|(?<=context: )\d+")
_SEQUENCES = re.compile(r"(?<=sequence: )\[.*\]")
# It passes over a variant with our kernels, and a static one, which has braces within.
_FUSED = re.compile(r"\{runtime: onnxruntime(?![^{}]*kernels)[^{}]*(?=\})")
_NEW_TOKENS = 32


def config_for(source: str | None) -> str:
    text = (HOME / "config" / "config.yaml").read_text(encoding="utf-8")
    if source is None:
        return text
    model = ModelEntry(source=source)
    line = f"  {_plain(_name_for(model))}: {_plain(source)}"
    # A hub that is down is left to the workflow, which then says what does not suit the model.
    with suppress(DownloadError):
        text = _fitted(text, _config_folder(model))
    return _MODEL.sub(lambda _: line, text)


def _config_folder(model: ModelEntry) -> Path:
    if folder := local_base(model):
        return folder
    from assay.sources.hub import fetch_config

    return fetch_config(model)


def _fitted(text: str, folder: Path) -> str:
    """Without the variants and the lengths that the workflow would refuse for this model."""
    check_config(folder)
    if architecture := foreseen(folder):
        context: int | None = architecture.context
        widths = [matrix.inputs for matrix in architecture.matrices]
        if obstacle(architecture):
            text = _FUSED.sub(r"\g<0>, portable: true", text)
    else:
        if "vision_config" in text_config(folder):  # most such types have no causal model
            from assay.model.traced.probe import check_type

            check_type(folder, own_code=True)
        context, widths = guessed_context(folder), guessed_widths(folder)
        text = _without(_without(text, "static:"), "kernels:").replace(", method: gptq", "")
    if packing := read_packing(folder):
        other = "int8" if packing.bits == 4 else "int4"
        text = _without(text, f"precision: {other}").replace(", method: gptq", "")
    if any(map(is_odd, widths)):
        text = _without(text, "precision: int4").replace("openvino-int8", "openvino-fp16")
        text = text.replace("openvino, precision: int8", "openvino, precision: fp16")
    return text if context is None else _shortened(text, context)


def _shortened(text: str, context: int) -> str:
    new_tokens = min(_NEW_TOKENS, context // 2)
    longest = context - new_tokens

    def sequences(found: re.Match[str]) -> str:
        return str(sorted({min(length, longest) for length in json.loads(found[0])}))

    text = _LENGTHS.sub(lambda length: str(min(int(length[0]), context)), text)
    text = text.replace("window: 128", f"window: {min(128, context // 4)}")
    text = text.replace(f"new_tokens: {_NEW_TOKENS}", f"new_tokens: {new_tokens}")
    return _SEQUENCES.sub(sequences, text)


def _without(text: str, key: str) -> str:
    return re.sub(rf"^  .*\{{runtime: .*{key}.*\n", "", text, flags=re.MULTILINE)


def _name_for(model: ModelEntry) -> str:
    last = model.folder.resolve().name if model.is_local else model.source.rpartition("/")[2]
    name = re.sub(r"[^a-z0-9._]+", "-", last.lower())[:80].strip("._-")
    is_taken = name == "logs" or name.startswith(("report.", "summary."))
    return f"model-{name}".rstrip("-") if is_taken or not name else name


def _plain(text: str) -> str:
    """As a YAML scalar."""
    is_safe = re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() != "null"
    return text if is_safe else json.dumps(text, ensure_ascii=False)
