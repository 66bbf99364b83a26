"""The real Snakefile, run on a folder of its own as a user would run it."""

import csv
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from copy import deepcopy

import yaml

from tiny import ROOT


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
        if "PYTHONPATH" in variables and "PYTHONPATH" in os.environ:
            variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        done = subprocess.run(
            self.command(*arguments),
            cwd=self.folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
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
