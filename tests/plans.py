"""The plan and the stages in this process and folder, without Snakemake."""

from collections import Counter

from assay import layout
from assay.pipeline import STAGES, Slot, adopt, worker
from assay.pipeline.plan import Plan, stamp_now


def jobs_for(target, found=None):
    """Each after its inputs."""
    found = {} if found is None else found
    if target.output not in found:
        for job in target.inputs().values():
            jobs_for(job, found)
        found[target.output] = target
    return list(found.values())


def due(config):
    """How many jobs of each stage a dry run would list."""
    jobs = jobs_for(STAGES[layout.REPORT](config, {}))
    reasons = Plan(adopted=adopt.adoptable(config)).reasons(jobs)
    return Counter(job.name for job in jobs if job.output in reasons)


def make(config, pattern=layout.REPORT, **wildcards):
    """How many jobs of each stage had to compute."""
    ran = Counter()
    for job in jobs_for(STAGES[pattern](config, wildcards)):
        job.output.parent.mkdir(parents=True, exist_ok=True)
        if not worker.reuse(job):
            worker.carry_out(job, stamp_now(job), Slot())
            ran[job.name] += 1
    return ran
