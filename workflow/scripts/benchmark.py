from assay.config import Point
from assay.workflow.job import running

with running(snakemake) as job:
    from assay.stages.benchmark import benchmark

    benchmark(job.folder("variant"), Point(**job.settings), job.threads, job.output)
