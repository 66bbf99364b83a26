"""What `assay run -n` prints: the jobs that are due, why, and the time and disk they would take."""

import shutil
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.errors import AssayError, describe
from assay.pipeline import Stage
from assay.pipeline.estimate import Estimator, download_bytes, duration, size
from assay.pipeline.resources import Resources
from assay.pipeline.status import jobs_text
from assay.sources.lineage import local_base

_NAMED = 3  # of a stage's variants or recipes


def listing(config: Config, resources: Resources, due: list[tuple[Stage, str]]) -> str:
    """`due` has each job with its reason, in an order in which they can run."""
    notes = _downloads(config, resources, [job for job, _ in due])
    estimator = Estimator(config, resources)
    groups: dict[str, dict[str, list[Stage]]] = {}
    for job, reason in due:
        groups.setdefault(reason, {}).setdefault(job.name, []).append(job)
    lines, seconds, kept, is_known = list[str](), 0.0, 0.0, True
    width = max(len(job.name) for job, _ in due)
    for reason, stages in groups.items():
        lines.append(f"Because {reason}:")
        for name, jobs in stages.items():
            estimates = list(map(estimator, jobs))
            time = sum(one.seconds * one.share for one in estimates)
            disk = sum(one.kept_bytes for one in estimates)
            figures = f"{duration(time):>7} {size(disk) if disk >= 1e6 else '':>8}"
            if not all(one.is_known for one in estimates):
                figures, is_known = f"{'?':>7} {'?':>8}", False
            lines.append(f"  {name:{width}} {len(jobs):4} {figures}  {_names(jobs)}".rstrip())
            seconds, kept = seconds + time, kept + disk
    may_grow = any(job.is_checkpoint for job, _ in due)
    about, cores = "about" if is_known and not may_grow else "at least", estimator.cores
    free = shutil.disk_usage(layout.RESULTS if Path(layout.RESULTS).exists() else ".").free
    lines += [
        "",
        f"{jobs_text(len(due))} would take {about} {duration(seconds)} on {cores} "
        f"core{'s' * (cores > 1)}, and write {about} {size(kept)}. The disk has {size(free)} free.",
        *["That is too little. Free some space, or work elsewhere with -d DIR."] * (kept > free),
        *["The search adds jobs as it goes, which are not counted."] * may_grow,
    ]
    return "\n".join(lines + notes)


def _downloads(config: Config, resources: Resources, due: list[Stage]) -> list[str]:
    """Fetches the configs of the models that are yet to be downloaded, and no weight."""
    notes = []
    for name in (job.model for job in due if job.pattern == layout.SOURCE):
        try:
            if local_base(config.models[name]) is None:
                from assay.sources.hub import fetch_config  # slow to import

                resources.fetched[name] = folder = fetch_config(config.models[name])
                if count := download_bytes(folder, resources.weights(name)):
                    notes.append(f"Downloading {name} comes on top: about {size(count)}.")
        except (AssayError, OSError) as error:
            notes.append(f"{name} is not estimated: {describe(error)}")
    return notes


def _names(jobs: list[Stage]) -> str:
    """Each job's first wildcard after the model, and that too if there are several."""
    skipped = len(jobs[0].config.models) == 1 and "model" in jobs[0].wildcards
    last = 2 if "model" in jobs[0].wildcards else 1
    names = sorted({"/".join([*job.wildcards.values()][skipped:last]) for job in jobs})
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return ", ".join(names[:_NAMED]) + more
