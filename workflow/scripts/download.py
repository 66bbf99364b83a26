from assay.config import Model
from assay.workflow.job import running

with running(snakemake) as job:
    from assay.stages.download import download

    download(Model(**job.settings), job.output)
