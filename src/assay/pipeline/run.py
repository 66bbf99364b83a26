"""One run of the workflow: what its rules ask, and what comes before and after its jobs."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from pydantic import BaseModel, ConfigDict
from snakemake.exceptions import WorkflowError
from snakemake.io import ancient, directory, temp
from snakemake.shell import shell

from assay import layout
from assay.config import Config, devices
from assay.config.loading import origin
from assay.errors import AssayError, describe, redact
from assay.gpus import visible
from assay.measure.machine import usable_cores
from assay.pipeline import STAGES, Slot, Stage, adopt, fork_server, preflight, store, worker
from assay.pipeline.engine import Engine
from assay.pipeline.lock import lock_folder
from assay.pipeline.outcome import conclude
from assay.pipeline.plan import Plan, stamp_now
from assay.pipeline.preview import Preview
from assay.pipeline.resources import Resources
from assay.pipeline.slurm import Node, largest_node
from assay.pipeline.stages.measurements import Benchmark, Measurement
from assay.pipeline.stages.weights import OutsideTool, recipes
from assay.processes import python_running
from assay.progress import WARNING
from assay.records import MANIFEST, write_text

_PINNED = "ASSAY_PLAN"  # the variable that names the file
_RUNS: dict[int, "Run"] = {}


class RunSettings(BaseModel):
    """What a run was planned with. A cluster's job reads the Snakefile again, perhaps after the
    config was edited."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    config: Config
    largest: Node | None
    forced: set[Path]

    def pin(self) -> None:
        """Named after its content, so that no node's file cache can give an earlier one."""
        text = self.model_dump_json()
        write_text(path := Path(f".snakemake/plans/{store.digest(text)}.json"), text)
        os.environ[_PINNED] = str(path)

    @classmethod
    def read(cls) -> "RunSettings | None":
        """None if the executor does not pass the environment on. Slurm's does."""
        path = Path(os.environ.get(_PINNED, ""))
        return cls.model_validate_json(path.read_bytes()) if path.is_file() else None


class Run:
    @classmethod
    def of(cls, workflow: Any, given: Mapping[str, Any]) -> "Run":
        """`given` is Snakemake's `config`. Each `use rule` reads a module's Snakefile again."""
        with without_traceback():
            known, run = _RUNS.get(id(workflow)), cls(Engine(workflow), given)
            if known and known.config != run.config:
                raise AssayError(
                    "llm-assay is imported twice, with two configs for one results folder. "
                    "Import it once, with all the models and variants."
                )
            if not known:
                adopt.unlink_metadata()
                run.engine.attach(run.config, run._plan, run._begin, run._start, run._finish)
        return _RUNS.setdefault(id(workflow), run)

    def __init__(self, engine: Engine, given: Mapping[str, Any]) -> None:
        self.engine, self._forced = engine, set[Path]()
        if pinned := RunSettings.read() if engine.is_in_a_job else None:
            self._where = "the run's config"
            self.config, self._forced = pinned.config, pinned.forced
            preflight.check_local(self.config, self._where)
        elif engine.is_module:
            self._where = "the module's config"
            self.config = preflight.load_checked([], given, self._where)
        else:
            files, overrides = engine.config_files(), engine.config_overrides()
            self._where = origin(files, overrides)
            self.config = preflight.load_checked(files, overrides, self._where)
        if engine.moves_paths:
            raise AssayError("llm-assay's files stay in results/. Leave the module's prefix out.")
        if engine.deploys_with_conda:
            preflight.check_conda()
        if engine.cores and not engine.is_in_a_job:
            self.config = self.config.on_cores(min(engine.cores, usable_cores()))
        self.resources, self._preview = Resources(self.config), Preview(self.config)
        if engine.is_in_a_job:
            self.resources.largest = pinned.largest if pinned else Node()

    # What the rules ask.

    def wildcards(self) -> dict[str, str]:
        return {
            "model": _one_of(self.config.models),
            "variant": _one_of(self.config.variants),
            "recipe": _one_of(recipes(self.config)),
            "purpose": _one_of(self.config.texts),
            "task": _one_of(self.config.tasks),
            "round": r"[1-9][0-9]*",
            "device": devices.PATTERN,
            "settings": r"[a-z][a-z0-9_+-]*",
            **dict.fromkeys(("batch", "sequence"), r"[1-9][0-9]*"),
        }

    def rules(self, checkpoints: Any) -> list["Rule"]:
        """`checkpoints` is Snakemake's."""
        return [
            Rule(
                self,
                checkpoints,
                stage,
                name,
                {key: _one_of(values) for key, values in only.items()},
            )
            for stage in STAGES.values()
            for name, only in stage.rules(self.config).items()
        ]

    def priority(self, job: Stage) -> int:
        return int(job.output in self._preview.needed)

    # Before and after the jobs.

    def _begin(self) -> None:
        with without_traceback():
            lock_folder()
            adopt.adopt(adopt.adoptable(self.config))
            if self.engine.is_on_cluster:
                self.resources.largest = largest_node() if self.engine.submits_to_slurm else Node()
            elif visible():
                self.engine.limit_gpus(len(visible()))

    def _plan(self, jobs: list[Stage], forced: set[Path]) -> dict[Path, str]:
        self._forced |= forced
        with without_traceback():
            return Plan(self._forced, adopt.adoptable(self.config)).reasons(jobs)

    def _start(self) -> None:
        """The checks that are worth making only for the jobs that are due."""
        due, config, where = self.engine.unfinished(), self.config, self._where
        is_deployed = self.engine.deploys_with_conda

        def each(wildcard: str, pattern: str) -> list[str]:
            return sorted({job.wildcards[wildcard] for job in due if job.pattern == pattern})

        uses = {(j.wildcards["variant"], j.device) for j in due if isinstance(j, Measurement)}
        with without_traceback():
            if not is_deployed:
                outside = each("variant", layout.OPTIMUM), each("recipe", layout.GPTQMODEL)
                preflight.refuse_undeployed(config, *outside, where)
            preflight.check_options(config, sorted({variant for variant, _ in uses}), where)
            if due and not self.engine.is_on_cluster:
                preflight.check_devices(config, uses, is_deployed, where)
            self.resources.fetched = preflight.check_hub(
                config, each("model", layout.SOURCE), where
            )
            preflight.check_data_sets(config, each("purpose", layout.TEXTS), where)
            RunSettings(config=config, largest=self.resources.largest, forced=self._forced).pin()
        self._preview.expect(due)

    def _finish(self) -> None:
        fork_server.stop()
        engine = self.engine
        is_here = not (engine.is_on_cluster or engine.deploys_with_conda)
        with without_traceback():
            jobs = engine.wanted(), engine.unfinished(), list(engine.failed())
            conclude(self.config, *jobs, self.config.cores if is_here else None)

    # A job.

    def do(self, context: Mapping[str, Any]) -> None:
        """The body of every rule. `context` holds what Snakemake gives a `run` block."""
        stage = next(s for s in STAGES.values() if s.name == context["params"].assay_stage)
        job = stage(self.config, dict(context["wildcards"].items()))
        log = Path(context["log"][0])
        try:
            is_done = self._reuse(job, log) or self._launch(job, log, context)
        except Exception as error:
            with suppress(OSError):  # the log's disk may be full
                log.write_text(worker.failure_text(error), encoding="utf-8")
            raise WorkflowError(f"{context['rule']} failed: {describe(error)}") from None
        if not is_done:
            with suppress(OSError):
                job.output.rmdir()  # which Snakemake has made for the manifest
            raise WorkflowError(f"{context['rule']} failed: {worker.failure_in(log)}")
        for line in log.read_text("utf-8", "replace").splitlines():
            if line.startswith(WARNING):
                print(line, file=sys.stderr, flush=True)
        if table := self._preview.after(job):
            print(table, file=sys.stderr, flush=True)

    def _reuse(self, job: Stage, log: Path) -> bool:
        made = job.consumer if isinstance(job, OutsideTool) else job
        if self._forced & {job.output, made.output} or not worker.reuse(made):
            return False
        if made is not job:
            job.output.mkdir()  # Snakemake expects it
        log.write_text(f"{job.name}: an earlier result has the same key\n", encoding="utf-8")
        return True

    def _launch(self, job: Stage, log: Path, context: Mapping[str, Any]) -> bool:
        resources = context["resources"]
        slot = Slot(context["threads"], resources.device, job.output in self._forced)
        if isinstance(job, OutsideTool):
            command = shlex.join(map(str, ["python", *job.arguments(slot.threads), job.output]))
            return _succeeds(f"{command} >{shlex.quote(str(log))} 2>&1", context)
        is_deployed = any(context[way] for way in ("conda_env", "container_img", "env_modules"))
        log.touch()
        if job.imports is None and not is_deployed:
            worker.carry_out(job, stamp_now(job), slot)
            log.write_text(f"{job.name}: finished\n", encoding="utf-8")
            return True
        order = worker.Order(
            config=self.config,
            pattern=job.pattern,
            wildcards=job.wildcards,
            stamp=stamp_now(job),
            slot=slot,
            log=log,
            is_submitted=self.resources.largest is not None,
        )
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            Path(file.name).write_text(order.model_dump_json(), encoding="utf-8")
            # A GPU's job sets the devices that its libraries see, and a cluster's runs but once.
            is_plain = slot.device == "cpu" and not (is_deployed or self.engine.is_in_a_job)
            if is_plain and fork_server.IS_SUPPORTED:
                return fork_server.run(job, Path(file.name), slot.threads, resources.tmpdir)
            python, *arguments = python_running(worker.__name__, file.name)
            return _succeeds(shlex.join(["python" if is_deployed else python, *arguments]), context)


def current() -> Run | None:
    """The run of this process, once its Snakefile has been read."""
    return next(reversed(_RUNS.values()), None)


class Rule:
    """A stage in the terms of a Snakemake rule."""

    def __init__(
        self, run: Run, checkpoints: Any, stage: type[Stage], name: str, only: dict[str, str]
    ) -> None:
        self._checkpoints = checkpoints
        self._run, self.stage, self.name, self.wildcards = run, stage, name, only
        self.is_local = stage.stays_on_submit_host(run.config)
        self.log = f"{layout.LOGS}/{stage.log_pattern}"
        self.group = self._group if stage is Benchmark else None
        self.priority = self._asking(run.priority)
        self.outputs = {
            "folder": [directory(stage.pattern), f"{stage.pattern}/{MANIFEST}"],
            "temporary": [temp(directory(stage.pattern))],
        }.get(stage.form, [stage.pattern, *stage.beside])
        asks = run.resources
        self.threads, self.environment = self._asking(asks.threads), self._asking(asks.environment)
        self.resources = {
            "machine": lambda w, threads: asks.machine(self._job(w), threads),
            "mem_mb": lambda w, attempt: asks.memory_mb(self._job(w), attempt),
            "runtime": lambda w, attempt: asks.minutes(self._job(w), attempt),
            "disk_mb": self._asking(asks.disk_mb),
            "gpu": self._asking(asks.gpus),
            "device": self._asking(asks.device),
        } | ({"slurm_extra": "--exclusive"} if stage.is_timed else {})

    def inputs(self, wildcards: Any) -> list[Any]:
        job = self._job(wildcards)
        for one in () if self._run.engine.is_in_a_job else job.checkpoints():
            getattr(self._checkpoints, one.name).get(**one.wildcards)  # raises until it has run
        with without_traceback():
            job.check_target()
        return [ancient(str(one.products[-1])) for one in job.inputs().values()]

    def _group(self, wildcards: Any) -> str:
        """A group starts when all its inputs are there, so none spans two variants."""
        name = "-".join([wildcards.model, wildcards.variant, wildcards.device.replace(":", "")])
        self._run.engine.group_by(name, self._run.config.cluster.points_per_job)
        return name

    def _job(self, wildcards: Any) -> Stage:
        return self.stage(self._run.config, dict(wildcards.items()))

    def _asking(self, question: Callable[[Stage], Any]) -> Callable[[Any], Any]:
        return lambda wildcards: question(self._job(wildcards))


def _succeeds(command: str, context: Mapping[str, Any]) -> bool:
    """In the rule's environment, with its threads."""
    try:
        shell("{command}", command=command, **context)
    except CalledProcessError:
        return False
    return True


def _one_of(names: Iterable[str]) -> str:
    """A wildcard constraint. With no names, nothing meets it."""
    return "|".join(map(re.escape, names)) or "(?!)"


@contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        sys.exit(redact(str(error)))
    except OSError as error:
        sys.exit(describe(error))
