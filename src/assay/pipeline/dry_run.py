"""What `assay run -n` prints: the jobs that are due, why, and the time and disk they would take."""

import shutil
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.errors import AssayError, describe
from assay.pipeline import Stage
from assay.pipeline.estimate import Estimator, download_bytes, duration, size
from assay.pipeline.resources import Resources
from assay.pipeline.stages.search import Round
from assay.pipeline.status import jobs_text
from assay.report.grid import subjects_of
from assay.sources.lineage import local_base

_NAMED = 3  # of a stage's variants or recipes


def listing(config: Config, resources: Resources, due: list[tuple[Stage, str]]) -> str:
    """`due` has each job with its reason, in an order in which they can run."""
    estimator = Estimator(config, resources)
    notes = _downloads(config, resources, estimator, [job for job, _ in due])
    groups: dict[str, dict[str, list[Stage]]] = {}
    for job, reason in due:
        stages = groups.setdefault(reason, {})
        stages[job.name] = stages.pop(job.name, [])  # a stage stands where its last job does
        stages[job.name].append(job)
    lines, seconds, kept, is_known = list[str](), 0.0, 0.0, True
    width = max(len(job.name) for job, _ in due)
    lines.append(f"  {'':{width}} jobs {'time':>7} {'disk':>8}")
    for reason, stages in groups.items():
        lines.append(f"Because {reason}:")
        for name, jobs in stages.items():
            estimates = list(map(estimator, jobs))
            time = sum(one.seconds * one.share for one in estimates)
            disk = sum(one.kept_bytes for one in estimates)
            shown = duration(time) if all(one.is_known for one in estimates) else "?"
            figures = f"{shown:>7} {size(disk) if disk >= 1e6 else '':>8}"
            is_known &= shown != "?"
            lines.append(f"  {name:{width}} {len(jobs):4} {figures}  {_names(jobs)}".rstrip())
            seconds, kept = seconds + time, kept + disk
    rounds = [job for job, _ in due if isinstance(job, Round)]
    about, cores = "about" if is_known and not rounds else "at least", estimator.cores
    free = shutil.disk_usage(layout.RESULTS if Path(layout.RESULTS).exists() else ".").free
    lines += [
        "",
        f"{jobs_text(len(due))} would take {about} {duration(seconds)} on {cores} "
        f"core{'s' * (cores > 1)}, and write {about} {size(kept)}. The disk has {size(free)} free.",
        *["That is too little. Free some space, or work elsewhere with -d DIR."] * (kept > free),
    ]
    return "\n".join([*lines, *([_whole_search(rounds, estimator)] if rounds else []), *notes])


def _whole_search(rounds: list[Round], estimator: Estimator) -> str:
    """Which candidates a search will try depends on what it measures."""
    config, ahead, jobs = rounds[0].config, list[Stage](), dict[Path, Stage]()
    for search in {one.model: one for one in rounds}.values():
        for name in config.variants:
            subject = subjects_of(config, search.model, name)[0]
            point = config.goal_point(subject.device)
            at = {"batch": str(point.batch), "sequence": str(point.sequence)}
            ahead += [*search.checks_of(subject), search.of(layout.BENCHMARK, **subject.names | at)]
    while ahead:
        if (job := ahead.pop()).output not in jobs:
            jobs[job.output] = job
            ahead += job.inputs().values()
    estimates = list(map(estimator, jobs.values()))
    seconds = sum(one.seconds * one.share for one in estimates)
    figures = f"{duration(seconds)} and {size(sum(one.kept_bytes for one in estimates))}"
    whole = f" Trying all {len(config.variants)} candidates would take about {figures}."
    return "The search adds jobs as it goes." + whole * all(one.is_known for one in estimates)


def _downloads(
    config: Config, resources: Resources, estimator: Estimator, due: list[Stage]
) -> list[str]:
    """Fetches the configs of the models that are yet to be downloaded, and no weight."""
    notes = []
    for name in (job.model for job in due if job.pattern == layout.SOURCE):
        try:
            if local_base(config.models[name]) is None:
                from assay.sources.hub import fetch_config  # slow to import

                resources.fetched[name] = folder = fetch_config(config.models[name])
                if count := download_bytes(folder, resources.weights(name)):
                    notes.append(f"Downloading {name} comes on top: about {size(count)}.")
            if not estimator.knows(name):
                first = f"assay run {layout.SOURCE.format(model=name)}"
                notes.append(f"{name} has to be traced. Its times are known after: {first}")
        except (AssayError, OSError) as error:
            notes.append(f"{name} is not estimated: {describe(error)}")
    return notes


def _names(jobs: list[Stage]) -> str:
    """Each job's first wildcard after the model, and that too if there are several."""
    skipped = len(jobs[0].config.models) == 1 and "model" in jobs[0].wildcards
    last = 2 if "model" in jobs[0].wildcards else 1
    names = sorted({"/".join([*job.wildcards.values()][skipped:last]) for job in jobs})
    names = [name for name in names if not name.isdigit()]
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return ", ".join(names[:_NAMED]) + more
