"""The workflow outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder
from snakemake.cli import get_argument_parser

import assay
from assay.cli import main
from assay.config.loading import load_config
from assay.pipeline.preflight import check_local
from assay.runtimes.onnx.library import usable_instruction_sets

from tiny import ROOT, TEXT, shared

CONFIG = Path("config.yaml")


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments, **keys):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **keys,
    )
    print(done.stdout)
    assert "Traceback" not in done.stdout
    return done


@pytest.mark.parametrize("name", ["tied", "traced-gpt2", "packed"])
def test_init_writes_a_config_that_suits_the_model(builds_of, name):
    source = (
        shared("checkpoints/llama-tiny-gptqmodel-4bit-g32-sym")
        if name == "packed"
        else builds_of(name).root / "model"
    )
    assert main(["init", str(source)]) == 0
    config = load_config([CONFIG])
    check_local(config, "config.yaml")
    assert ("onnx-static" in config.variants) == (name != "traced-gpt2")
    assert "# a hub id or a folder" in CONFIG.read_text()


@pytest.mark.parametrize("name", ["My model: #1", "null", "logs", "模型"])
def test_a_folders_name_stays_text(builds, name):
    shutil.copytree(builds.root / "model", name)
    assert main(["init", name]) == 0
    assert [model.source for model in load_config([CONFIG]).models.values()] == [name]


def test_no_config_is_overwritten_or_left_behind(builds, capsys):
    for arguments, message in [(["run"], "Name a model"), (["run", "./typo"], "neither a folder")]:
        assert (main(arguments), CONFIG.exists()) == (1, False)
        assert message in capsys.readouterr().err
    assert main(["init"]) == 0
    for arguments in (["init"], ["run", str(builds.source)]):
        assert main(arguments) == 1
        assert "is here already" in capsys.readouterr().err
    assert CONFIG.read_text() == (ROOT / "config" / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("-n", "--cores all -n"),
        ("-j 1", "-j 1"),
        ("-j1", "-j1"),
        ("--jobs=1", "--jobs=1"),
        ("-nj1", "-nj1"),
        ("-c4", "-c4"),
        ("-eslurm", "-eslurm"),
        ("--profile none", "--cores all --profile none"),
        ("all", "--cores all all"),
        ("{}/results/summary.csv", "--cores all results/summary.csv"),
        (
            "--configfile config.yaml results/summary.csv -n",
            "--cores all results/summary.csv --configfile config.yaml -n",
        ),
    ],
)
def test_what_snakemake_is_given(typed, passed, given):
    assert main(["init"]) == main(["run", *typed.format(Path.cwd()).split()]) == 0
    assert given[given.index("--snakefile") + 2 :] == passed.split()


@pytest.fixture
def given(monkeypatch):
    arguments = []
    monkeypatch.setattr(sys, "argv", sys.argv)  # so that these are restored
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("snakemake.cli.args_to_api", lambda *_: not arguments.extend(sys.argv))
    return arguments


@pytest.mark.parametrize(
    ("flags", "is_ours"),
    [("-n", True), ("-R all", True), ("-nq", False), ("--list", False), ("--dag", False)],
)
def test_flags_that_ask_for_output_keep_snakemakes(flags, is_ours, given):
    assert main(["init"]) == main(["run", *flags.split()]) == 0
    assert ("--logger" in given) == is_ours


@pytest.mark.parametrize(("flags", "passed"), [("--verbose", 0), ("--verb --verbose", 1)])
def test_debugging_lines_take_verbose_twice(flags, passed, given):
    assert main(["init"]) == main(["run", *flags.split()]) == 0
    assert (given.count("--verbose"), "--logger" in given) == (passed, False)


@pytest.mark.parametrize("arguments", ["run --help", "run OWNER/NAME -n -h"])
def test_the_help_has_flags_that_snakemake_takes(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(arguments.split())
    flags = set(re.findall(r"(?<= )--?[a-zA-Z][\w-]*", capsys.readouterr().out))
    assert {"-n", "--cores", "--configfile", "--verbose"} <= flags
    assert flags <= set(re.findall(r"--?[\w-]+", get_argument_parser().format_help()))
    assert not CONFIG.exists()


def test_a_target_in_the_place_of_the_model_gets_the_near_ones(capsys):
    assert (main(["init"]), main(["run", "summary.csv"])) == (0, 1)
    assert capsys.readouterr().err.endswith("The nearest are:\n  results/summary.csv\n")


@pytest.mark.parametrize(
    "flags",
    [
        "-dout",
        "-d=out",
        "-ndout",
        "-nd out",
        "--dir out",
        "--directory=out",
        "-d first -d out",
        "--profile mine",
    ],
)
def test_the_config_is_written_where_snakemake_will_look(builds, flags, given):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("directory: out\n")
    assert main(["run", str(builds.root / "model"), *flags.split()]) == 0
    assert sorted(map(str, Path().glob("**/config.yaml"))) == [
        "mine/config.yaml",
        "out/config.yaml",
    ]
    assert given[-len(flags.split()) :] == flags.split()


@pytest.mark.parametrize("flags", ["--profile slurm", "--profile=slurm", "--prof slurm"])
def test_the_shipped_profile_however_it_is_spelled(flags, given):
    assert main(["init"]) == main(["run", *flags.split()]) == 0
    passed = " ".join(given[given.index("--snakefile") + 2 :])
    assert passed == flags.replace("slurm", str(ROOT / "profiles" / "slurm"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--typo", "unrecognized arguments: --typo"),
        ("--configf a.yaml", "ambiguous option: --configf"),
        ("-c many", "cores"),
        ("--profile absent", "no profile.yaml"),
    ],
)
def test_flags_that_snakemake_refuses_leave_no_config(builds, flags, message, given, capsys):
    assert main(["run", str(builds.root / "model"), *flags.split()]) == 1
    assert (message in capsys.readouterr().err, CONFIG.exists(), given) == (True, False, [])


@pytest.mark.parametrize("flags", ["--configfile config.yaml deep.yaml", "--configfiles=deep.yaml"])
def test_every_config_file_is_held_to_the_limits(flags, capsys):
    Path("deep.yaml").write_text("a: " + "[" * 2000)
    assert (main(["init"]), main(["run", *flags.split()])) == (0, 1)
    assert "deep.yaml: line 1 is nested over 20 levels" in capsys.readouterr().err


def test_the_wheel_carries_the_workflow(builds, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed := tmp_path / "site")
        assert not [name for name in archive.namelist() if "__pycache__" in name]
    keys = {"env": os.environ | {"PYTHONPATH": str(installed)}}
    run = "-m", "assay", "run", builds.root / "model"
    planned = python(*run, "-n", "-d", "planned", **keys)
    assert (planned.returncode, Path("planned/config.yaml").exists()) == (0, True)
    assert "would take about" in planned.stdout
    assert (installed / "snakemake_logger_plugin_assay" / "__init__.py").exists()

    Path("text.txt").write_text(TEXT, encoding="utf-8")
    config = yaml.safe_load(Path("planned/config.yaml").read_text())
    config["variants"] = {
        name: config["variants"][f"onnx-{name}"] | {"method": "rtn"}
        for name in ("static", "kernels")
    }
    config["parity"] |= {"text": "text.txt", "tokens": 128}
    config["benchmark"] = {"batch": 2, "sequence": 40, "new_tokens": 3, "runs": 1}
    CONFIG.write_text(yaml.safe_dump(config))
    profile = "results/model/profile/static/cpu/default/b2-s40"
    assert python(*run, "results/report.html", profile, "--cores", 2, **keys).returncode == 0
    (log,) = Path(".snakemake/log").iterdir()
    assert f"{installed}/assay/shipped/Snakefile" in log.read_text()
    report = Path("results/report.csv").read_text()
    assert report.count(",ok,") == 2
    assert f"instruction_set={usable_instruction_sets()[0]}" in report
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert "Plotly" in page
    assert f">{usable_instruction_sets()[0]}<" in page
    operators = Path(profile, "operators.csv").read_text()
    assert "token,MatMulNBits,18," in operators  # nine in each of two rows


@pytest.mark.slow
def test_another_snakefile_imports_ours(builds):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    settings = {
        "models": {"m": str(builds.root / "model")},
        "variants": {"v": {"runtime": "onnxruntime", "precision": "int4"}},
        "parity": {"text": "text.txt", "tokens": 32, "length": 32},
    }
    snakefile = """
import assay

module llm_assay:
    snakefile: assay.SNAKEFILE
    config: config["assay"]
    # prefix

use rule * from llm_assay as assay_*

rule mine:
    input: "results/summary.csv"
    output: "mine.json"
    shell: "cp {input} {output}"

onsuccess:
    print("their handler")
"""

    def run(text):
        Path("Snakefile").write_text(text)
        CONFIG.write_text(yaml.safe_dump({"theirs": 1, "assay": settings}))
        return python("-m", "snakemake", "mine.json", "--cores", 2, "--configfile", CONFIG)

    done = run(snakefile)
    assert (done.returncode, "their handler" in done.stdout) == (0, True)
    assert ",ok," in Path("mine.json").read_text()
    settings["variants"]["v"]["limits"] = {"kl_mean": 1e-9}
    done = run(snakefile)
    assert (done.returncode, "over_limit: v of m" in done.stdout) == (1, True)
    assert (
        "Leave the module's prefix out" in run(snakefile.replace("# prefix", 'prefix: "x"')).stdout
    )


def test_the_catalogs_layout_and_lint():
    for name in ("config/README.md", ".snakemake-workflow-catalog.yml", "workflow/Snakefile"):
        assert (ROOT / name).is_file()
    shutil.copy(ROOT / "config" / "config.yaml", CONFIG)
    done = python("-m", "snakemake", "--snakefile", assay.SNAKEFILE, "--lint")
    assert (done.returncode, "in a good condition" in done.stdout) == (0, True)
