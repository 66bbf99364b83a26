from entry import running

with running(snakemake) as job:
    from assay.measure.timing import benchmark
    from assay.measure.trial import Trial

    benchmark(Trial(**job.trial()), job.output)
