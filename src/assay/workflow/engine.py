"""Everything that reaches into Snakemake's internals."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from assay.workflow.cores import WHOLE_MACHINE


@dataclass(frozen=True)
class FailedJob:
    rule: str
    log: Path


class Engine:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow

    def config_files(self) -> list[Path]:
        """Those of `--configfile`, which replace `config.yaml` instead of adding to it."""
        return [Path(path) for path in self._workflow.overwrite_configfiles or ["config.yaml"]]

    def config_overrides(self) -> dict[str, Any]:
        """Those of `--config`."""
        return dict(self._workflow.config_settings.config or {})

    def limit_machine(self) -> None:
        """A cap in the profile would be dropped by any `--resources` on the command line."""
        self._workflow.register_resource("machine", WHOLE_MACHINE)

    def keep_metadata_in(self, folder: Path) -> None:
        """Without its record of a job's params, Snakemake takes any output for current."""
        link = Path(".snakemake/metadata")
        folder.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            return
        # Metadata with no such sibling is taken for an old format, and migrated.
        link.with_name("incomplete").mkdir(parents=True, exist_ok=True)
        if link.exists():
            shutil.copytree(link, folder, dirs_exist_ok=True)
            shutil.rmtree(link)
        link.symlink_to(os.path.relpath(folder, link.parent))

    def deploys_with_conda(self) -> bool:
        return any(m.name == "CONDA" for m in self._workflow.deployment_settings.deployment_method)

    def to_run(self, wildcard: str, *rules: str) -> list[str]:
        """The values of `wildcard` among the jobs of `rules` that this run has to do."""
        jobs = [job for job in self._workflow.dag.needrun_jobs() if job.rule.name in rules]
        return sorted({job.wildcards[wildcard] for job in jobs})

    def outputs(self) -> set[Path]:
        """Of every job that the targets depend on, whether or not it had to run."""
        return {Path(path) for job in self._workflow.dag.jobs for path in job.output}

    def unmade(self) -> dict[Path, FailedJob | None]:
        """The outputs that this run owed, each with the failed job that is to blame, if any."""
        dag, failed = self._workflow.dag, self._workflow.scheduler.failed
        blamed: dict[Any, FailedJob | None] = {}

        def blame(job: Any) -> FailedJob | None:
            if job not in blamed:
                if job in failed:
                    blamed[job] = FailedJob(job.rule.name, Path(job.log[0]))
                else:
                    causes = filter(None, map(blame, dag.dependencies[job]))
                    blamed[job] = min(causes, key=str, default=None)
            return blamed[job]

        return {Path(path): blame(job) for job in dag.needrun_jobs() for path in job.output}
