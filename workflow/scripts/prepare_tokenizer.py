from entry import running

with running(snakemake) as job:
    job.spare_torch()

    from assay.runtimes.onnx.tokenizer import prepare_tokenizer

    prepare_tokenizer(job.folder("source"), job.output)
