from entry import running

with running(snakemake) as job:
    from assay.config import Settings
    from assay.measure.parity import check_parity

    folders, chosen = (job.folder("variant"), job.folder("reference")), Settings(**job.settings)
    check_parity(*folders, job.wildcards.device, job.threads, chosen, job.output)
