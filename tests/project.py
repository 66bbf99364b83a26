"""The real Snakefile, run on a folder of its own as a user would run it."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from copy import deepcopy
from functools import cache

import yaml

from tiny import ROOT

# Importing Snakemake takes longer than most runs do, so one process does that and forks for each.
_SERVER = """
import json, os, sys
import assay.pipeline.run, snakemake.cli, snakemake_executor_plugin_slurm
for line in sys.stdin:
    sys.argv[1:], folder, variables, log = json.loads(line)
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(log, os.O_WRONLY), 1)
        os.dup2(1, 2)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        sys.exit(snakemake.cli.main())
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@cache
def _server(python_path):
    """One for each PYTHONPATH, which Python reads only as it starts."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-P", "-c", _SERVER], **pipes)


def _in_a_fork(command, folder):
    server = _server(os.environ.get("PYTHONPATH"))
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        request = [command[3:], str(folder), dict(os.environ), log.name]
        print(json.dumps(request), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(command, int(server.stdout.readline()), log.read())


class Outcome:
    def __init__(self, done):
        self.code, self.text = done.returncode, done.stdout
        self.planned = Counter(re.findall(r"^ *(?:local)?rule (\w+):", self.text, re.MULTILINE))
        self.started = Counter(re.findall(r"^localrule (\w+):", self.text, re.MULTILINE))


class Project:
    def __init__(self, folder, config):
        self.folder, self.config = folder, deepcopy(config)

    @classmethod
    def at(cls, folder):
        return cls(folder, yaml.safe_load((folder / "config.yaml").read_text()))

    def copy(self, folder):
        return Project(shutil.copytree(self.folder, folder, symlinks=True), self.config)

    def command(self, *arguments):
        """It also writes the config."""
        config = {"answers": {"prompts": []}} | self.config
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        own = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "--cores", "8"]
        return [*own, *(arguments or ["results/report.csv"])]

    def run(self, *arguments, quiet=False, **variables):
        """With `variables`, or outside pytest, in a new Python."""
        command = list(map(str, self.command(*arguments)))
        if "PYTHONPATH" in variables and "PYTHONPATH" in os.environ:
            variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        if variables or sys.platform != "linux" or "PYTEST_CURRENT_TEST" not in os.environ:
            keys = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, cwd=self.folder, env=os.environ | variables, **keys)
        else:
            done = _in_a_fork(command, self.folder)
        if not quiet:
            print(done.stdout)
            assert "Traceback" not in done.stdout
        return Outcome(done)

    def rows(self, table="report"):
        with (self.folder / "results" / f"{table}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def read(self, path):
        return (self.folder / "results" / path).read_text(encoding="utf-8")

    def statuses(self, table="report"):
        return [(row["variant"], row["status"]) for row in self.rows(table)]
