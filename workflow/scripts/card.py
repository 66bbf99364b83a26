from entry import running

with running(snakemake) as job:
    from assay.report.card import write_card

    write_card(job.folder("variant"), job.paths("parities"), job.settings["limits"], job.output)
