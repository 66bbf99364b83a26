from entry import running

with running(snakemake) as job:
    job.spare_torch()

    from assay.runtimes.openvino.tokenizer import convert_tokenizer

    convert_tokenizer(job.folder("source"), job.output)
