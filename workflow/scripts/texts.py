from assay.config.text import user_path
from assay.workflow.job import running

with running(snakemake) as job:
    from assay.stages.texts import read_texts, sample_texts

    source, text = job.folder("source"), job.settings["text"]
    size = job.settings["samples"], job.settings["length"]
    if text is None:
        build = job.folder("graph"), job.folder("weights")
        sample_texts(source, *build, job.wildcards.purpose, *size, job.threads, job.output)
    else:
        read_texts(source, user_path(text), *size, job.output)
