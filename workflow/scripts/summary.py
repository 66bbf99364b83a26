from assay.config import Config
from assay.report.tables import write_summary
from assay.workflow.job import running

with running(snakemake) as job:
    write_summary(Config(**job.settings), job.output)
