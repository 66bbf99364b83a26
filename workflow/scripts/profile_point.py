from entry import running

with running(snakemake) as job:
    from assay.measure.trial import Trial
    from assay.measure.profile import profile

    profile(Trial(**job.trial()), job.output)
