from assay.config import Config
from assay.report.tables import write_report
from assay.workflow.job import running

with running(snakemake) as job:
    write_report(Config(**job.settings), job.output)
