from assay.config import Recipe
from assay.workflow.job import running

with running(snakemake) as job:
    from assay.stages.quantize import quantize

    calibration = job.optional_folder("calibration")
    quantize(job.folder("source"), Recipe(**job.settings), calibration, job.threads, job.output)
