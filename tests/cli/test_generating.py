"""`assay generate` and `assay chat`, as a user runs them."""

import datetime
import decimal
import io
import json
import os
import pty
import re
import select
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pyarrow as pa
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pyarrow import parquet

import assay
from assay.cli import main

from tiny import ROOT

FIGURES = r"\[\d+ prompt tokens.*first token in \d+ ms, then [\d.]+ tokens/s"


@pytest.fixture(scope="module")
def folder(builds_of):
    return builds_of("biased").variant("onnxruntime", "fp32")


def command(*arguments, python=(sys.executable,), **keys):
    arguments = [*python, "-m", "assay", *map(str, arguments)]
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", **keys)
    assert "Traceback" not in done.stderr
    return done


def test_a_prompt_after_the_flags(folder):
    done = command(
        "generate", folder, "--max-new-tokens", 8, "--system", "Hi", "水 a", "--top-k", 1
    )
    expected = assay.load(folder).generate("水 a", assay.Options(max_new_tokens=8), system="Hi")
    assert done.stdout.splitlines() == f"{expected.text}\n".splitlines()
    assert re.fullmatch(f"{FIGURES}; cut at --max-new-tokens]\n", done.stderr)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffone\r\n\r\n=two, 水\r\n\r\n"),
        ("p.CSV", 'id,Prompt\n1,one\n,\n2,"=two, 水"\n'),
        ("p.jsonl", '{"prompt": "one"}\n\n{"prompt": ""}\n{"prompt": "=two, 水"}'),
    ],
)
def test_a_file_of_prompts(folder, tmp_path, name, content, generated):
    (tmp_path / name).write_bytes(content.encode())
    rows = list(map(json.loads, generated(tmp_path / name, "--json").splitlines()))
    assert [(row["row"], row["prompt"]) for row in rows] == [(1, "one"), (2, ""), (3, "=two, 水")]
    alone = assay.load(folder).generate("=two, 水", assay.Options(max_new_tokens=5))
    assert (rows[2]["tokens"], rows[2]["text"]) == (alone.tokens, alone.text)
    assert list(rows[1]) == list(rows[2])
    assert [rows[1][key] for key in vars(alone)] == [None] * len(vars(alone))
    assert f"[2]\n\n[3] =two, 水\n{alone.text}\n" in generated(tmp_path / name)


@pytest.fixture
def generated(folder, capsys):
    def run(path, *flags):
        code = main(["generate", str(folder), f"--prompts={path}", "--max-new-tokens=5", *flags])
        return capsys.readouterr()[code]

    return run


def test_a_column_with_the_name_of_one_of_our_keys_is_kept(tmp_path, generated):
    (tmp_path / "p.csv").write_text("row,body,prompt,text,input_text,label\n7,Hi,a,b,c,d\n")
    line = json.loads(generated(tmp_path / "p.csv", "--json", "--column", "body"))
    assert (line["row"], line["prompt"], len(line["tokens"])) == (1, "Hi", 5)
    assert list(line.items())[-5:] == [
        ("input_row", "7"),
        ("input_prompt", "a"),
        ("input_input_text", "b"),
        ("input_text", "c"),
        ("label", "d"),
    ]


def test_parquets_values_become_valid_json(tmp_path, generated):
    values = {
        "day": (datetime.date(2025, 1, 2), "2025-01-02"),
        "when": (datetime.datetime(2025, 1, 2, 3, 4), "2025-01-02T03:04:00"),
        "took": (datetime.timedelta(minutes=1), 60),
        "price": (decimal.Decimal("1.10"), "1.10"),
        "blob": (b"\xff\0", "/wA="),
        "scores": ([float("nan"), -float("inf"), 1.5], [None, "-Infinity", 1.5]),
        "inner": ({"blob": b"a"}, {"blob": "YQ=="}),
    }
    columns = {name: [stored] * 2 for name, (stored, _) in values.items()}
    parquet.write_table(pa.table(columns | {"prompt": [None, "Hi"]}), tmp_path / "p.parquet")
    lines = generated(tmp_path / "p.parquet", "--json").splitlines()
    blank, asked = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (blank["row"], blank["text"], asked["row"], asked["prompt"]) == (1, None, 2, "Hi")
    assert {name: asked[name] for name in values} == {n: own for n, (_, own) in values.items()}


def test_a_refused_prompt_is_named_by_its_row(tmp_path, generated):
    (tmp_path / "p.csv").write_text("id,prompt\n1,\n2,Hi\n3," + "x" * 100_000)
    assert "p.csv: line 4: prompt 3: the prompt has over 128 tokens" in generated(
        tmp_path / "p.csv"
    )


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_standard_input_is_not_read_without_end(folder, name, generated, capsys, monkeypatch):
    piped = io.BytesIO(b"x" * 2**25)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert main([name, str(folder)]) == 1
    assert "the prompt has over 16,777,216 characters" in capsys.readouterr().err
    assert piped.tell() < 2**25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "x"], "absent is not a variant's folder"),
        (["absent", "x", "--top-p", "2"], "top_p is 2.0"),
        (["absent", "x", "--prompts", "p.txt"], "Keep one"),
        (["absent", "--prompts", "absent.txt"], "absent.txt cannot be read"),
        (["absent", "x", "--column", "c"], "--column is for --prompts"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["generate", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_chat_at_a_terminal_survives_ctrl_c(tmp_path, builds):
    """This model repeats a token for as long as it may."""
    folder = builds.variant("onnxruntime", "fp32")
    ours, theirs = pty.openpty()
    slowly = (
        "import fcntl, signal, sys, termios, time; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from assay.cli import generating, main\n"
        "generating._show = lambda text: (print('~', end='', flush=True), time.sleep(0.1))\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    arguments = [sys.executable, "-c", slowly, "chat", folder, "--temperature", "99", "--seed", "0"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def answer(keys, awaited):
        os.write(ours, keys)
        seen = ""
        while awaited not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    with subprocess.Popen(arguments, start_new_session=True, **streams) as process:
        try:
            answer(b"", ">>> ")
            answer(b"Hello\n", "~")
            assert "; interrupted]" in answer(b"\x03", ">>> ")
            answer(b"More\n", "~")
            assert re.search(r"\(\d+ cached\)", answer(b"\x03", ">>> "))
            assert "the context holds 128" in answer(b"x" * 200 + b"\n", "context holds 128")
            os.write(ours, b"/exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()


def closure(names):
    found, pending = {}, list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in found:
            found[name] = metadata.distribution(name)
            required = map(Requirement, found[name].requires or ())
            pending += [
                r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""})
            ]
    return found


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_chat_with_only_the_packages_that_the_docs_name(builds, runtime, tmp_path):
    docs = (ROOT / "docs" / "generating.md").read_text(encoding="utf-8")
    names = re.search(r"^pip install onnxruntime ([\w -]+)", docs, re.MULTILINE)[1].split()
    packages = closure([runtime, *names])
    assert not {"torch", "snakemake", "onnx"} & packages.keys()
    for package in packages.values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(package.locate_file(top))
    (tmp_path / "assay").symlink_to(Path(assay.__file__).parent)
    bare = {"python": (sys.executable, "-S"), "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    arguments = "chat", builds.variant(runtime, "int4"), "--max-new-tokens", 3
    done = command(*arguments, input="One\r\nTwo \\\nlines\n\n/reset\nThree\n", **bare)
    assert (done.returncode, len(re.findall(FIGURES, done.stderr))) == (0, 3)
    assert "this needs Snakemake" in command("run", **bare).stderr
