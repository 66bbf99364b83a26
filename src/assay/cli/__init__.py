"""The `assay` command. Its commands and their flags are public."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module

from assay import __version__
from assay.errors import AssayError, describe, redact

_RUN = """\
Build, verify and time a model's variants, and write results/report.html.

  MODEL                 a hub id or a folder; config.yaml is written for it
                        if there is none
  TARGET                a path under results/, such as results/summary.csv
                        for quality alone (default: results/report.csv)

the usual flags:
  -n, --dry-run         list what would run and why, with time and disk
  -c, --cores N         use at most N cores (default: all)
  -d, --directory DIR   work in DIR, which has config.yaml and results/
  --configfile FILE     use FILE in place of config.yaml
  -R, --forcerun RULE   run a rule's jobs again, such as benchmark
  --resources mem_mb=N  cap the memory of the jobs that run at a time
  --profile slurm       submit the jobs to Slurm
  --sdm conda           run each job in its tested conda environment
  --list                list the rules
  --verbose             show Snakemake's own output; twice for debugging

Any other flag goes to Snakemake too: see snakemake --help."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:  # argparse cannot leave flags that it does not know in their order
        parsed = _parse(["run", *{"-h", "--help"}.intersection(arguments)])
    else:
        parsed = _parse(arguments)
    parsed.rest = arguments[1:]
    try:
        module, function = parsed.command.split(":")
        getattr(import_module(f"assay.cli.{module}"), function)(parsed)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as into head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        print(f"assay: this needs the package {error.name}. Install it.", file=sys.stderr)
        return 1
    except (AssayError, OSError, MemoryError) as error:
        message = redact(str(error)) if isinstance(error, AssayError) else describe(error)
        print(f"assay: {message}", file=sys.stderr)
        return 1
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    parsed, left = parser.parse_known_args(arguments)
    # argparse settles an optional positional at the first flag, so it misses a prompt after one.
    text = (
        left[1:] if left[:1] == ["--"] else [one for one in left if not re.fullmatch(r"-\S+", one)]
    )
    if getattr(parsed, "prompt", "") is None and len(text) == 1 and left in (text, ["--", *text]):
        parsed.prompt = text[0]
    elif left:
        parser.error(f"unrecognized arguments: {' '.join(left)}. Put quotes around a prompt.")
    return parsed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="assay", description="Choose a runtime and a precision for a language model."
    )
    parser.add_argument("--version", action="version", version=f"llm-assay {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, target: str, summary: str, **keys: str) -> argparse.ArgumentParser:
        keys = {"description": summary} | keys
        own = commands.add_parser(name, help=summary, allow_abbrev=False, **keys)  # type: ignore[arg-type]
        own.set_defaults(command=target)
        return own

    init = command("init", "running:init", "write a commented config.yaml")
    init.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
    usage = "assay run [MODEL] [TARGET ...] [FLAG ...]"
    run = command("run", "running:run", "run the workflow here", usage=usage, description=_RUN)
    run.formatter_class = argparse.RawDescriptionHelpFormatter

    clean = command("clean", "running:clean", "remove what the config no longer needs")
    clean.add_argument("-n", "--dry-run", action="store_true", help="only list it")
    clean.add_argument("--configfile", nargs="+", metavar="FILE", help="in place of config.yaml")
    clean.add_argument("-d", "--directory", default=".", metavar="DIR", help="that has results/")

    compare = command("compare", "comparing:compare", "show what moved between two runs")
    compare.add_argument("old", metavar="OLD", help="a table, or a folder in results/history")
    compare.add_argument("new", metavar="NEW", help="the same; exits with 1 if it is worse")

    generate = command("generate", "generating:generate", "answer a prompt, or a file of prompts")
    _add_shared(generate)
    add = generate.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="read from standard input if left out")
    add("--prompts", metavar="FILE", help="one prompt per line, or JSONL, CSV or Parquet")
    add("--column", metavar="NAME", help="of that file (default: prompt, text or messages)")
    add("--batch", type=int, default=8, metavar="N", help="prompts at a time (default: 8)")
    add("--raw", action="store_true", help="continue the text, with its control tokens")
    add("--json", action="store_true", help="print one JSON object per prompt or row")
    _add_shared(command("chat", "generating:chat", "hold a conversation"))
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="such as results/MODEL/variants/VARIANT")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add = parser.add_argument_group("decoding, which is greedy by default").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="default: 512")
    add("--temperature", type=float, metavar="T", help="sample; 0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--seed", type=int, metavar="N", help="for the same samples again")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    ends = "a further end token; may be repeated"
    add("--end-token", action="append", type=int, dest="end_tokens", metavar="ID", help=ends)
    add = parser.add_argument_group("loading").add_argument
    add(
        "--context", type=int, metavar="N", help="tokens per row (default: the model's, up to 4096)"
    )
    add("--device", default="cpu", help="default: cpu")
    add("--threads", type=int, metavar="N", help="default: the physical cores")
    add("--speculate", action="store_true", help="faster where the answer repeats the prompt")
    add("--trust-remote-code", action="store_true", help="run the folder's own Python files")
