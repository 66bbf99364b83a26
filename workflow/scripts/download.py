from entry import running

with running(snakemake) as job:
    from assay.checkpoint.pin import download
    from assay.config import Model

    download(Model(**job.settings), job.output)
