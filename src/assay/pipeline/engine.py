"""All that reaches into Snakemake's internals, which is why its minor version is pinned.

Snakemake still builds the DAG, schedules, submits and retries. It has no public way to do these:
leave it to the plan which jobs run, keep a job's earlier output until the new one is whole, and
call us before and after every run, also one that is idle or has this workflow as a module.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError
from snakemake.jobs import Job, Reason

from assay import layout
from assay.config import Config
from assay.pipeline import STAGES, Stage
from assay.pipeline.resources import WHOLE_MACHINE

# From the jobs and those that the user forces, to why each one that is due has to run.
Planner = Callable[[list[Stage], set[Path]], Mapping[Path, str]]


class Engine:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._jobs: dict[Any, Stage] = {}

    # Known while the Snakefile is being read.

    @property
    def is_module(self) -> bool:
        return not self._workflow.modifier.is_main_snakefile()

    @property
    def moves_paths(self) -> bool:
        """Whether a module's `prefix` or `replace_prefix` does."""
        modifier = self._workflow.modifier.path_modifier
        return modifier.modify(layout.REPORT, "output") != layout.REPORT

    @property
    def is_in_a_job(self) -> bool:
        return not self._workflow.is_main_process

    @property
    def deploys_with_conda(self) -> bool:
        return any(m.name == "CONDA" for m in self._workflow.deployment_settings.deployment_method)

    @property
    def cores(self) -> int | None:
        """Of `--cores`, unless jobs go elsewhere."""
        settings = self._workflow.resource_settings
        return settings.cores if settings.nodes in (None, 1, settings.cores) else None

    def config_files(self) -> list[Path]:
        """Those of `--configfile`, which replace `config.yaml` instead of adding to it."""
        return [Path(path) for path in self._workflow.overwrite_configfiles or ["config.yaml"]]

    def config_overrides(self) -> dict[str, Any]:
        """Those of `--config`."""
        return dict(self._workflow.config_settings.config or {})

    def describe_rules(self) -> None:
        """For `--list`. A rule's docstring can only be a literal."""
        for rule in self._workflow.rules:
            if stage := _stage_of(rule):
                rule.docstring = stage.__doc__

    def attach(
        self,
        config: Config,
        plan: Planner,
        begin: Callable[[], None],
        start: Callable[[], None],
        finish: Callable[[], None],
    ) -> None:
        """A run that is no dry run calls `begin`, makes its plan, and calls the other two."""
        workflow = self._workflow
        # A cap in the profile would be dropped by any `--resources` on the command line.
        workflow.register_resource("machine", WHOLE_MACHINE)
        if self.is_in_a_job:
            return
        build, execute, is_running = workflow._build_dag, workflow.execute, False

        def build_by_plan() -> None:
            nonlocal is_running
            runs = bool(workflow.executor_plugin) and not (workflow.dryrun or workflow.touch)
            if runs:
                begin()
            self._follow(config, plan)
            build()
            if runs:
                start()
            is_running = runs

        def execute_and_finish(*arguments: Any, **keys: Any) -> None:
            try:
                execute(*arguments, **keys)
            except WorkflowError:
                if is_running and workflow.scheduler:
                    finish()
                raise
            if is_running:
                finish()

        workflow._build_dag, workflow.execute = build_by_plan, execute_and_finish

    def _follow(self, config: Config, plan: Planner) -> None:
        """Every input of our rules is `ancient`, so a job of ours runs only if it is forced."""
        dag = self._workflow.dag
        decide, search, asked = dag.update_needrun, dag.bfs, set(dag.forcefiles)
        reasons: dict[Path, str] = {}

        async def decide_by_plan(*arguments: Any, **keys: Any) -> None:
            new = {
                job: stage(config, dict(job.wildcards.items()))
                for job in dag.jobs
                if job not in self._jobs and (stage := _stage_of(job.rule))
            }
            forced = {
                one.output
                for job, one in new.items()
                if job.rule in dag.forcerules or not asked.isdisjoint(job.output)
            }
            reasons.update(plan(list(new.values()), forced) if new else {})
            self._jobs |= new
            due = {
                job: reasons[one.output] for job, one in self._jobs.items() if one.output in reasons
            }
            dag.forcefiles -= {path for job in self._jobs for path in job.output}
            dag.forcefiles |= {path for job in due for path in job.output}
            # Snakemake looks at no job below one that has to run, as all of those usually do.
            dag.bfs = lambda *how: (job for job in search(*how) if job not in self._jobs)
            try:
                await decide(*arguments, **keys)
            finally:
                del dag.bfs
            for job in self._jobs:
                dag.reason(job).no_metadata = False  # or it would warn, though we need none
            dag._reason.update({job: _Reason(why) for job, why in due.items() if dag.needrun(job)})

        dag.update_needrun = decide_by_plan

    # Known once a run has begun.

    @property
    def is_on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec)

    @property
    def submits_to_slurm(self) -> bool:
        plugin = self._workflow.executor_plugin
        return plugin is not None and plugin.name == "slurm"

    def group_by(self, group: str, size: int) -> None:
        settings = self._workflow.group_settings
        if group not in settings.group_components:
            settings.group_components = {**settings.group_components, group: size}

    def limit_gpus(self, count: int) -> None:
        """Unless `--resources` does."""
        if "gpu" not in self._workflow.global_resources:
            self._workflow.register_resource("gpu", count)

    def wanted(self) -> list[Stage]:
        """All that the targets depend on, whether or not it has to run."""
        return [self._jobs[job] for job in self._workflow.dag.jobs if job in self._jobs]

    def unfinished(self) -> list[Stage]:
        return [self._jobs[job] for job in self._workflow.dag.needrun_jobs() if job in self._jobs]

    def failed(self) -> Iterator[tuple[Stage, str]]:
        """Each with the name of its rule."""
        for submitted in getattr(self._workflow.scheduler, "failed", ()):
            for job in submitted.jobs if submitted.is_group() else [submitted]:
                if job in self._jobs:
                    yield self._jobs[job], job.rule.name


class _Reason(Reason):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        super().__init__()
        self.forced, self.derived, self._text = True, False, text

    def get_names(self) -> Iterator[str]:
        yield self._text

    def __str__(self) -> str:
        return self._text


def _stage_of(rule: Any) -> type[Stage] | None:
    """A Snakefile that imports ours may rename the rules."""
    name = rule.params.get("assay_stage")
    return next((stage for stage in STAGES.values() if stage.name == name), None)


def _keeps_outputs(job: Any) -> bool:
    stage = _stage_of(job.rule)
    return stage is not None and stage.form != "temporary"


_remove, _clean_up = Job.remove_existing_output, Job.cleanup


async def _remove_before(job: Any) -> None:
    if not _keeps_outputs(job):
        await _remove(job)
    for log in job.log:
        await log.remove(remove_non_empty_dir=False)


async def _clean_up_after(job: Any, *arguments: Any, **keys: Any) -> None:
    if not _keeps_outputs(job):
        await _clean_up(job, *arguments, **keys)


Job.remove_existing_output, Job.cleanup = _remove_before, _clean_up_after
