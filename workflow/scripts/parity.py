from assay.workflow.job import running

with running(snakemake) as job:
    from assay.stages.parity import check_parity

    variant, reference = job.folder("variant"), job.folder("reference")
    check_parity(variant, reference, job.wildcards.device, job.threads, job.output)
