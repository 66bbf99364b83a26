from entry import running

with running(snakemake) as job:
    from assay.reference import write_reference

    write_reference(job.folder("source"), job.folder("texts"), job.output, job.device)
