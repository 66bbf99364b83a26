from entry import running

with running(snakemake) as job:
    from assay.checkpoint.gptq_export import write_gptq_checkpoint

    write_gptq_checkpoint(job.folder("source"), job.folder("weights"), job.output)
