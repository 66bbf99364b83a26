"""`assay init`, `assay run` and `assay clean`."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import chdir, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

from assay import HOME
from assay.cli.template import config_for
from assay.config.loading import load_config, origin, read_yaml
from assay.config.text import user_path
from assay.errors import AssayError
from assay.processes import quiet_transformers

_CONFIG = Path("config.yaml")
# Snakemake's flags, as its parser names them, that ask for its own output or run no job.
_OWN_OUTPUT = (
    *("verbose", "quiet", "logger", "printshellcmds", "show_failed_logs", "debug", "debug_dag"),
    *("lint", "list_rules", "list_target_rules", "print_compilation", "containerize", "archive"),
    *("dag", "rulegraph", "filegraph", "d3dag", "summary", "detailed_summary", "report"),
    *("reporter", "list_changes", "list_input_changes", "list_params_changes", "list_untracked"),
    *("list_conda_envs", "conda_create_envs_only", "conda_cleanup_envs", "cleanup_metadata"),
    *("cleanup_shadow", "container_cleanup_images", "delete_all_output", "delete_temp_output"),
    *("generate_unit_tests", "unlock", "touch", "immediate_submit"),
)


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
    _, asked = _as_snakemake_reads([*own, *flags])
    if not asked.configfile:
        _prepare(model, Path(asked.directory or "."))
    elif model is not None:
        raise AssayError("--configfile names its own models. Leave the model or the flag out.")
    for path in asked.configfile:
        read_yaml(Path(path))  # Snakemake reads it first, with no limits and with tracebacks
    if not (asked.cores or asked.jobs) and asked.executor in (None, "local", "dryrun", "touch"):
        own += ["--cores", "all"]
    if not any(getattr(asked, name) for name in _OWN_OUTPUT):
        own = ["--logger", "assay", *own]
        quiet_transformers()  # or a fork server would write into the display as it imports it
    # Snakemake's own --verbose adds its debugging lines, so that takes the flag twice.
    if verbose := next((flag for flag in flags if _spells(flag, "--verbose", "--verb")), None):
        flags.remove(verbose)
    sys.stdout.flush()
    _snakemake([*own, *flags])


def _snakemake(flags: list[str]) -> None:
    """In this process, which has imported it already."""
    from snakemake.cli import args_to_api

    sys.argv = ["snakemake", *flags]  # which its log starts with
    parser, asked = _as_snakemake_reads(flags)
    try:
        succeeded = args_to_api(asked, parser)
    except OSError:
        raise
    except Exception as error:  # of flags that do not go together; it reports any later one itself
        raise _refused(str(error)) from None
    if not succeeded:
        sys.exit(1)


def clean(parsed: Namespace) -> None:
    from assay.pipeline.clean import clean_results

    files = [Path(path).absolute() for path in parsed.configfile or ()] or [_CONFIG]
    with chdir(parsed.directory):
        clean_results(load_config(files), origin(files, None), parsed.dry_run)


def _as_snakemake_reads(flags: list[str]) -> tuple[ArgumentParser, Namespace]:
    """With what its profiles set. Flags can be joined, shortened and repeated in many ways."""
    from snakemake.cli import parse_args

    said = io.StringIO()  # which profiles it uses
    try:
        with redirect_stderr(said):
            return parse_args(flags)
    except SystemExit as stop:
        if not stop.code:  # it has printed its help or its version
            raise
        why = said.getvalue().strip().rpartition("\n")[2].partition("rror: ")[2]
    except Exception as error:  # the parsers of its values share no narrower class
        why = str(error)
    raise _refused(why)


def _refused(why: str) -> AssayError:
    return AssayError(f"Snakemake refuses the flags: {why.rstrip('. ')}. See snakemake --help.")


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
                f"results/{_near_targets(model)}"
            )


def _near_targets(typed: str) -> str:
    from assay.pipeline.targets import near

    found = near(typed, load_config([_CONFIG]))
    return "\n  ".join([". The nearest are:", *found]) if found else "."


def _names(model: str) -> bool:
    listed = load_config([_CONFIG]).models
    sources = {os.path.abspath(one.folder) for one in listed.values()}  # noqa: PTH100
    return model in listed or os.path.abspath(user_path(model)) in sources  # noqa: PTH100


def _write(model: str | None) -> None:
    text = config_for(model)
    with _CONFIG.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {_CONFIG.absolute()}.")
