from entry import running

with running(snakemake) as job:
    from assay.config import Settings
    from assay.config.sections import Answers
    from assay.measure.answers import write_answers
    from assay.sources.documents import report_prompts

    folders = job.folder("variant"), job.folder("source")
    section = Answers(**{key: job.settings[key] for key in Answers.model_fields})
    asked = report_prompts(section), section.new_tokens
    how = job.wildcards.device, job.threads, Settings(**job.settings["settings"])
    write_answers(*folders, *asked, *how, job.output)
